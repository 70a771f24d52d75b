"""The ops that programs from release 0.1.0 call, one for each layer, pool and group."""
