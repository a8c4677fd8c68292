# The main config, unless the working folder has a conf/trtflow.yaml, or --config-name or config=
# names another. Whichever it is, trtflow_defaults.yaml goes ahead of it.
