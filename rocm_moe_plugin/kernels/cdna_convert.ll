; CDNA's conversions of two values in a word. Every call gives the part of the word as a constant,
; so one conversion is left once it is inlined.
; Triton caches builds by this file's path, not its text: rename a function if you change it.
target triple = "amdgcn-amd-amdhsa"

declare <2 x float> @llvm.fma.v2f32(<2 x float>, <2 x float>, <2 x float>)
declare <2 x float> @llvm.amdgcn.cvt.pk.f32.fp8(i32, i1 immarg)
declare <2 x float> @llvm.amdgcn.cvt.scalef32.pk.f32.fp4(i32, float, i32 immarg)
declare <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32, float, i32 immarg)

; Returns value * slope + offset, rounded to bf16's precision if %rounds is 1. The arithmetic is here
; so that it stays packed in these pairs: LLVM would pair up other values, with a move for each.
define i64 @cdna_convert_fp8_to_fp32(
    i32 %word, i32 %half, float %slope, float %offset, i32 %rounds) alwaysinline {
  %low = call <2 x float> @llvm.amdgcn.cvt.pk.f32.fp8(i32 %word, i1 false)
  %high = call <2 x float> @llvm.amdgcn.cvt.pk.f32.fp8(i32 %word, i1 true)
  %is_high = trunc i32 %half to i1
  %pair = select i1 %is_high, <2 x float> %high, <2 x float> %low
  %one_slope = insertelement <2 x float> poison, float %slope, i32 0
  %one_offset = insertelement <2 x float> poison, float %offset, i32 0
  %slopes = shufflevector <2 x float> %one_slope, <2 x float> poison, <2 x i32> zeroinitializer
  %offsets = shufflevector <2 x float> %one_offset, <2 x float> poison, <2 x i32> zeroinitializer
  %exact = call <2 x float> @llvm.fma.v2f32(
      <2 x float> %pair, <2 x float> %slopes, <2 x float> %offsets)
  %raised = call <2 x float> @llvm.fma.v2f32(
      <2 x float> %exact, <2 x float> <float 65536.0, float 65536.0>, <2 x float> %exact)
  %rounded = call <2 x float> @llvm.fma.v2f32(
      <2 x float> %exact, <2 x float> <float -65536.0, float -65536.0>, <2 x float> %raised)
  %is_rounded = trunc i32 %rounds to i1
  %result = select i1 %is_rounded, <2 x float> %rounded, <2 x float> %exact
  %bits = bitcast <2 x float> %result to i64
  ret i64 %bits
}

define i64 @cdna_convert_fp4_to_fp32(i32 %word, i32 %byte) alwaysinline {
  %pair0 = call <2 x float> @llvm.amdgcn.cvt.scalef32.pk.f32.fp4(i32 %word, float 1.0, i32 0)
  %pair1 = call <2 x float> @llvm.amdgcn.cvt.scalef32.pk.f32.fp4(i32 %word, float 1.0, i32 1)
  %pair2 = call <2 x float> @llvm.amdgcn.cvt.scalef32.pk.f32.fp4(i32 %word, float 1.0, i32 2)
  %pair3 = call <2 x float> @llvm.amdgcn.cvt.scalef32.pk.f32.fp4(i32 %word, float 1.0, i32 3)
  %odd = trunc i32 %byte to i1
  %high = icmp uge i32 %byte, 2
  %low_pair = select i1 %odd, <2 x float> %pair1, <2 x float> %pair0
  %high_pair = select i1 %odd, <2 x float> %pair3, <2 x float> %pair2
  %pair = select i1 %high, <2 x float> %high_pair, <2 x float> %low_pair
  %bits = bitcast <2 x float> %pair to i64
  ret i64 %bits
}

define i32 @cdna_convert_fp4_to_bf16(i32 %word, float %scale, i32 %byte) alwaysinline {
  %pair0 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %word, float %scale, i32 0)
  %pair1 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %word, float %scale, i32 1)
  %pair2 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %word, float %scale, i32 2)
  %pair3 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %word, float %scale, i32 3)
  %odd = trunc i32 %byte to i1
  %high = icmp uge i32 %byte, 2
  %low_pair = select i1 %odd, <2 x bfloat> %pair1, <2 x bfloat> %pair0
  %high_pair = select i1 %odd, <2 x bfloat> %pair3, <2 x bfloat> %pair2
  %pair = select i1 %high, <2 x bfloat> %high_pair, <2 x bfloat> %low_pair
  %bits = bitcast <2 x bfloat> %pair to i32
  ret i32 %bits
}
