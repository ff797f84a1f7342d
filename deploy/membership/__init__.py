"""How members find a job: its ticket, and a ZooKeeper of its own."""
