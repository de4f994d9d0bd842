"""Templates from images and Dockerfiles."""
