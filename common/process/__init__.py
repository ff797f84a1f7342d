"""How a member's process begins and ends: its large imports, and the report of its crash."""
