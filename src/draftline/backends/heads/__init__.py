"""Published draft heads: what their files hold, apart from any back end."""
