"""The routes with which a trainer changes a running server. `control_folder` turns them on."""
