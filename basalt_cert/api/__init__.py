"""The public Python functions. Users import them from `basalt_cert` itself."""
