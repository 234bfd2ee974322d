; gfx950's conversion of one byte of a word, two e2m1 values, to a pair of bf16 times a power of two.
; Triton caches builds by this file's path, not its text: rename the function if you change it.
target triple = "amdgcn-amd-amdhsa"

declare <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32, float, i32 immarg)

; Every call gives `byte` as a constant, so one conversion is left once this is inlined.
define i32 @fp4_convert_byte(i32 %word, float %scale, i32 %byte) alwaysinline {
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
