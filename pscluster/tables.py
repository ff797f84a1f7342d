"""Reads the embedding tables that a run has exported.

users = pscluster.tables.StoredTable("runs/a/tables/users")
rows = users.lookup([7, -3])
"""

from pscluster.common.tables.files import StoredTable
from pscluster.common.tables.terms import initial_rows
from pscluster.common.tensors import TableSpec

__all__ = ["StoredTable", "TableSpec", "initial_rows"]
