"""The router and the experts of a mixture-of-experts (MoE) layer, in plain torch and in Triton."""
