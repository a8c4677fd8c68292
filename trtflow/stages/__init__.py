"""The built-in stages. Each imports its heavy libraries only when it has work to do."""
