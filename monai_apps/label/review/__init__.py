"""The review page: static files in `page/`, and the routes that it needs besides MONAI Label's."""
