from osc_rdma._datatypes.layout cimport Layout


cdef Layout known_layout(object datatype)
cpdef Layout decode(object datatype, object comm, bint keep=*)
cdef Layout bfloat16  # few MPIs have a datatype for it
