# The gate's config in compose.yaml, which gives it its addresses. ../config.yaml explains every setting.

# Memory work runs whenever nobody is using the model, and gives way when somebody does.
windows: []
drain:
  idle_seconds: 60
