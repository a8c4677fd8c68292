"""`pipeline=explain`: why a run failed, what makes it pass, and where its time goes."""
