# CASED-Sphere: labels from centres and diameters alone.
labels: spheres
