"""The HTTP server: an app, one core that runs generations, and a module for each protocol."""
