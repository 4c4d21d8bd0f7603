"""Name tables and settings of the towers that several families share."""
