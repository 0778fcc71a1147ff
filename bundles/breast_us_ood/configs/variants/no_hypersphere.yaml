# Without the benign or malignant term (eq. 9).
hypersphere_weight: 0
