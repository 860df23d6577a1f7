"""Analyses of stored histories. Users reach them through `gradstore.tensorlogic`."""
