# Without the subtype term (eq. 6). Only malignancy is then learnt.
subsphere_weight: 0
