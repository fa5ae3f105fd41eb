; Calls a kernel on a tuple of NumPy arrays, whose fields it reads in place. numpy_call.py says why.

%Any = type { i32, i32, i64 }  ; TVMFFIAny
%Tensor = type { ptr, i32, i32, i32, i32, ptr, ptr, i64 }  ; DLTensor
%Array = type { ptr, i32, ptr, ptr, ptr, ptr, i32 }  ; after its header: data, axes, shape, strides, base, dtype, flags
; The function, the class ndarray, the constants' %Any and the arrays' %Param; the bytes before an object's fields and
; before a tuple's items; the bits that an address must not have; and the numbers of constants and of arrays.
%Call = type { ptr, ptr, ptr, ptr, i64, i64, i64, i64, i64 }
%Param = type { i64, i64, i64, i64 }  ; from _param

declare i32 @TVMFFIFunctionCall(ptr, ptr, i32, ptr)
declare ptr @memcpy(ptr, ptr, i64)

; It takes the addresses of a %Call and of the tuple, and returns whether the arrays were fit for the kernel.
define i32 @__tvm_ffi_call(ptr %self, ptr %given, i32 %two, ptr %result) {
entry:
  %call.at = getelementptr %Any, ptr %given, i32 0, i32 2
  %call.address = load ptr, ptr %call.at
  %call = load %Call, ptr %call.address
  %tuple.at = getelementptr %Any, ptr %given, i32 1, i32 2
  %tuple = load ptr, ptr %tuple.at
  %header = extractvalue %Call %call, 4
  %length.at = getelementptr i8, ptr %tuple, i64 %header
  %length = load i64, ptr %length.at
  %items.offset = extractvalue %Call %call, 5
  %items = getelementptr i8, ptr %tuple, i64 %items.offset
  %constants = extractvalue %Call %call, 7
  %count = extractvalue %Call %call, 8
  %params = extractvalue %Call %call, 3
  %all = add i64 %constants, %count
  %args = alloca %Any, i64 %all
  %tensors = alloca %Tensor, i64 %count
  %ends = alloca ptr, i64 %count
  %ignored = alloca %Any
  store %Any { i32 2, i32 0, i64 0 }, ptr %result  ; False
  %is_whole = icmp eq i64 %length, %count
  br i1 %is_whole, label %next, label %unfit
next:
  %i = phi i64 [0, %entry], [%after, %pass]
  %item.at = getelementptr ptr, ptr %items, i64 %i
  %item = load ptr, ptr %item.at
  %param.at = getelementptr %Param, ptr %params, i64 %i
  %param = load %Param, ptr %param.at
  %tensor = getelementptr %Tensor, ptr %tensors, i64 %i
  %end = call ptr @describe(%Call %call, %Param %param, ptr %item, ptr %tensor)
  %is_plain = icmp ne ptr %end, null
  br i1 %is_plain, label %compare, label %unfit
compare:
  %end.at = getelementptr ptr, ptr %ends, i64 %i
  store ptr %end, ptr %end.at
  %is_safe = call i1 @is_safe(%Param %param, ptr %tensors, ptr %ends, i64 %i)
  br i1 %is_safe, label %pass, label %unfit
pass:
  %place = add i64 %constants, %i
  %arg.at = getelementptr %Any, ptr %args, i64 %place
  %address = ptrtoint ptr %tensor to i64
  %arg = insertvalue %Any { i32 7, i32 0, i64 0 }, i64 %address, 2  ; a pointer to a DLTensor
  store %Any %arg, ptr %arg.at
  %after = add i64 %i, 1
  %is_array = icmp slt i64 %after, %count
  br i1 %is_array, label %next, label %run
run:
  %first = extractvalue %Call %call, 2
  %bytes = mul i64 %constants, 16
  call ptr @memcpy(ptr %args, ptr %first, i64 %bytes)
  store %Any zeroinitializer, ptr %ignored
  store %Any { i32 2, i32 0, i64 1 }, ptr %result  ; True
  %function = extractvalue %Call %call, 0
  %narrow = trunc i64 %all to i32
  %status = call i32 @TVMFFIFunctionCall(ptr %function, ptr %args, i32 %narrow, ptr %ignored)
  ret i32 %status
unfit:
  ret i32 0
}

; Fills in the tensor and returns the end of its bytes, or null for anything but a dense array of the right type.
define internal ptr @describe(%Call %call, %Param %param, ptr %item, ptr %tensor) {
entry:
  %header = extractvalue %Call %call, 4
  %fields = getelementptr i8, ptr %item, i64 %header
  %class.at = getelementptr ptr, ptr %fields, i64 -1
  %class = load ptr, ptr %class.at
  %ndarray = extractvalue %Call %call, 1
  %is_ndarray = icmp eq ptr %class, %ndarray
  br i1 %is_ndarray, label %read, label %unfit
read:
  %array = load %Array, ptr %fields
  %data = extractvalue %Array %array, 0
  %axes = extractvalue %Array %array, 1
  %shape = extractvalue %Array %array, 2
  %dtype = extractvalue %Array %array, 5
  %flags = extractvalue %Array %array, 6
  %dtype.fields = getelementptr i8, ptr %dtype, i64 %header
  %mark.at = getelementptr i64, ptr %dtype.fields, i64 1
  %mark = load i64, ptr %mark.at
  %wanted = extractvalue %Param %param, 0
  %is_other_type = icmp ne i64 %mark, %wanted
  %needed = extractvalue %Param %param, 3
  %wide = zext i32 %flags to i64
  %unset = xor i64 %wide, -1
  %missing = and i64 %needed, %unset
  %address = ptrtoint ptr %data to i64
  %low_bits = extractvalue %Call %call, 6
  %misalignment = and i64 %address, %low_bits
  %faults = or i64 %missing, %misalignment
  %is_awkward = icmp ne i64 %faults, 0
  %is_unfit = or i1 %is_other_type, %is_awkward
  %itemsize = extractvalue %Param %param, 2
  br i1 %is_unfit, label %unfit, label %next
next:
  %axis = phi i32 [0, %read], [%after, %multiply]
  %bytes = phi i64 [%itemsize, %read], [%more, %multiply]
  %is_axis = icmp slt i32 %axis, %axes
  br i1 %is_axis, label %multiply, label %fill
multiply:
  %extent.at = getelementptr i64, ptr %shape, i32 %axis
  %extent = load i64, ptr %extent.at
  %more = mul i64 %bytes, %extent
  %after = add i32 %axis, 1
  br label %next
fill:
  %type.wide = extractvalue %Param %param, 1
  %type = trunc i64 %type.wide to i32
  %placed = insertvalue %Tensor { ptr null, i32 1, i32 0, i32 0, i32 0, ptr null, ptr null, i64 0 }, ptr %data, 0
  %ranked = insertvalue %Tensor %placed, i32 %axes, 3
  %typed = insertvalue %Tensor %ranked, i32 %type, 4
  %shaped = insertvalue %Tensor %typed, ptr %shape, 5
  store %Tensor %shaped, ptr %tensor
  %end = getelementptr i8, ptr %data, i64 %bytes
  ret ptr %end
unfit:
  ret ptr null
}

; Outputs come last, and each must lie apart from all the arrays before it.
define internal i1 @is_safe(%Param %param, ptr %tensors, ptr %ends, i64 %i) {
entry:
  %start.at = getelementptr %Tensor, ptr %tensors, i64 %i
  %start = load ptr, ptr %start.at
  %end.at = getelementptr ptr, ptr %ends, i64 %i
  %end = load ptr, ptr %end.at
  %needed = extractvalue %Param %param, 3
  %is_output = icmp uge i64 %needed, 1024  ; it must be writeable
  br i1 %is_output, label %next, label %safe
next:
  %other = phi i64 [0, %entry], [%after, %compare]
  %is_earlier = icmp slt i64 %other, %i
  br i1 %is_earlier, label %compare, label %safe
compare:
  %its_start.at = getelementptr %Tensor, ptr %tensors, i64 %other
  %its_start = load ptr, ptr %its_start.at
  %its_end.at = getelementptr ptr, ptr %ends, i64 %other
  %its_end = load ptr, ptr %its_end.at
  %is_below = icmp ule ptr %its_end, %start
  %is_above = icmp ule ptr %end, %its_start
  %is_apart = or i1 %is_below, %is_above
  %after = add i64 %other, 1
  br i1 %is_apart, label %next, label %unsafe
safe:
  ret i1 true
unsafe:
  ret i1 false
}
