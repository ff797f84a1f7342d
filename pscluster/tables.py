"""Reads the embedding tables that a run has exported.

users = pscluster.tables.StoredTable("runs/a/tables/users")
rows = users.lookup([7, -3])
"""

from pscluster.common.model.tensors import TableSpec
from pscluster.common.stored.table_files import StoredTable
from pscluster.common.tables.terms import initial_rows

__all__ = ["StoredTable", "TableSpec", "initial_rows"]
