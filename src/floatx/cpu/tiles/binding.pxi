# NumPy's arrays and a Layout, as kernels take them.

cdef extern from "floatx/api/tensor.h" nogil:
    ctypedef int fx_format
    int fx_value_bits(fx_format format)
    enum:
        FX_MAX_AXES
        FX_MAX_SIDE

    ctypedef struct fx_axis:
        int64_t size, stride, block, scale_stride

    ctypedef struct fx_operand:
        const uint8_t *data
        fx_format format
        bint single

    ctypedef struct fx_streams:
        const uint8_t *words
        int64_t line_step, word_step
        int style

    ctypedef struct fx_packing:
        int bits, zero
        fx_streams codes, zeros
        int64_t n_groups, row_step, group_step
        const uint8_t *groups
        const uint8_t *places

    ctypedef struct fx_adjustments:
        bint any, swap_pairs, column_divide
        int rotation
        fx_operand row_scale, column_scale

    ctypedef struct fx_tensor:
        fx_format format
        const uint8_t *data
        const uint8_t *end
        int64_t rows, cols, run, first_row, height
        int n_axes
        fx_axis axes[FX_MAX_AXES]
        fx_operand scale, global_scale, zero_point, bias
        bint divide, global_divide, in_bands
        fx_packing packing
        const void *side[FX_MAX_SIDE]
        int64_t parameter[FX_MAX_SIDE]
        fx_adjustments adjustments


cdef uint8_t *address(array, const uint8_t **end=NULL) except? NULL:
    """The first element of an array, valid while the array lives; NULL for None.

    `end` is given the address after its highest element.
    """
    cdef Py_buffer view
    if array is None:
        return NULL
    # Without PyBUF_FORMAT, which ml_dtypes' arrays refuse.
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef uint8_t *first = <uint8_t *>view.buf
    cdef int axis
    if end:
        end[0] = first + view.itemsize if view.len else first
        for axis in range(view.ndim if view.len else 0):
            end[0] += max((view.shape[axis] - 1) * view.strides[axis], 0)
    PyBuffer_Release(&view)
    return first


cdef uint8_t *first_float(memory) except? NULL:
    """Of what `contiguous_floats` gives."""
    return <uint8_t *><uintptr_t>memory if type(memory) is int else address(memory)


cdef object FLOAT32 = np.dtype(np.float32), empty = np.empty


cdef int describe_operand(fx_operand *operand, array) except -1:
    if array is not None:
        operand.data = address(array)
        operand.format = FORMAT_IDS[array.dtype.type.__name__]
        operand.single = array.size == 1
    return 0


cdef fx_streams streams_of(streams) except *:
    if streams is None:
        return fx_streams(NULL, 0, 0, 0)
    return fx_streams(address(streams.words), streams.line_step, streams.word_step, streams.style)


cdef fx_packing packing_of(p) except *:
    return fx_packing(p.bits, p.zero, streams_of(p.codes), streams_of(p.zeros), p.n_groups,
                      p.row_step, p.group_step, address(p.groups), address(p.places))


cdef int describe_adjustments(fx_adjustments *c, a) except -1:
    c.any, c.swap_pairs, c.column_divide = True, a.swap_pairs, a.column_divide
    c.rotation = a.rotation
    describe_operand(&c.row_scale, a.row_scale)
    return describe_operand(&c.column_scale, a.column_scale)


cdef class Tensor:
    cdef fx_tensor c
    cdef object owner  # of all that `c` points to
    cdef readonly bint takes_int8

    @property
    def rows(self):
        return self.c.rows

    def __init__(self, layout):
        if len(layout.axes) > FX_MAX_AXES:
            raise ValueError(f"{len(layout.axes)} axes, where the limit is {FX_MAX_AXES}")
        self.owner, self.takes_int8 = layout, takes_int8(layout)
        self.c.format = FORMAT_IDS[layout.format]
        self.c.data = address(layout.data, &self.c.end)
        self.c.rows, self.c.cols, self.c.run = layout.rows, layout.cols, layout.run
        self.c.n_axes = len(layout.axes)
        for i, (size, stride, block, scale_stride) in enumerate(layout.axes):
            self.c.axes[i] = fx_axis(size, stride, block, scale_stride)
        describe_operand(&self.c.scale, layout.scale)
        describe_operand(&self.c.global_scale, layout.global_scale)
        describe_operand(&self.c.zero_point, layout.zero_point)
        describe_operand(&self.c.bias, layout.bias)
        self.c.divide, self.c.global_divide = layout.divide, layout.global_divide
        self.c.first_row, self.c.height = layout.first_row, layout.height
        self.c.in_bands = layout.in_bands
        if layout.packing is not None:
            self.c.packing = packing_of(layout.packing)
        if layout.adjustments is not None:
            describe_adjustments(&self.c.adjustments, layout.adjustments)
        for i, array in enumerate(layout.side[:FX_MAX_SIDE]):
            self.c.side[i] = address(array)
        for i, number in enumerate(layout.parameters[:FX_MAX_SIDE]):
            self.c.parameter[i] = number


cdef int describe_matrix(fx_tensor *c, const uint8_t *data, shape, format) except -1:
    """Fills in a zeroed tensor, for contiguous floats."""
    c.format, c.data, c.rows, c.cols, c.run = FORMAT_IDS[format], data, 1, 1, 1
    for axis in range(PyTuple_Size(shape)):
        c.rows, c.cols = c.rows * c.cols, <object>PyTuple_GetItem(shape, axis)
    cdef int64_t row_bytes = c.cols * fx_value_bits(c.format) // 8
    c.end, c.n_axes = data + c.rows * row_bytes, c.rows != 1
    c.axes[0] = fx_axis(c.rows, row_bytes, max(c.rows, 1), 0)
    return 0


def matrix(array, str format):
    cdef Tensor self = Tensor.__new__(Tensor)
    self.owner = array
    describe_matrix(&self.c, address(array), array.shape, format)
    return self
