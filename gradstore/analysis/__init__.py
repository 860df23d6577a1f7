"""Questions about histories. `gradstore.tensorlogic` exports the functions that answer them."""
