"""Microkernels for one panel times many rows. `dot` serves a few rows, straight from the packed weights.

With many rows it pays to decode a panel once, into the form that the multiply instruction reads. `kernels.py` picks one
of four kinds of arithmetic, each with its own encoding of the rows, and an instruction set to run it:

    row_scaled      4 bits or fewer        int8, one scale a row and one a column   `amx`, `amx_chunked` or `vnni`
    channel_scaled  int8 per channel       the stored weights, and rows of 16 bits  `amx`
    span_scaled     int8 in groups of 128  int8, with scales for every 128 inputs   its own AMX loop
    bfloat16        all other weights      bfloat16, summed in float32              `amx` or `amx_chunked`

`call.py` has the arguments that all of them take, and `output.py` the epilogue that activates and stores their sums.
"""
