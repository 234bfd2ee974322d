"""`norm_quant`: a residual add, RMSNorm and FP8 quantising, for the linear that reads them."""
