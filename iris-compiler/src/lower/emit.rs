//! A terse layer over inkwell's builder: types, constants and single instructions.
//!
//! Where one operand is a vector and another a scalar, the scalar is repeated in every lane. No method returns an
//! error: the IR has been verified, so a failure is a bug in Iris, and it ends the compilation at once.

use std::fmt::Display;

use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::builder::Builder;
use inkwell::context::Context;
use inkwell::intrinsics::Intrinsic;
use inkwell::llvm_sys::core::LLVMBuildFreeze;
use inkwell::module::Module;
use inkwell::types::{BasicType, BasicTypeEnum, FunctionType};
use inkwell::values::{AsValueRef, BasicValue, BasicValueEnum, CallSiteValue, FunctionValue};
use inkwell::values::{InstructionOpcode as Opcode, InstructionValue};
use inkwell::{AddressSpace, FloatPredicate, IntPredicate};

use super::vector::{lane_type, lanes_of};
use crate::ir::{Constant, Scalar};
use crate::{Result, Target, llvm};

/// An LLVM scalar or vector.
pub type Val<'c> = BasicValueEnum<'c>;
/// The type of a [`Val`].
pub type Ty<'c> = BasicTypeEnum<'c>;

/// The address space of device memory, on NVIDIA's GPUs and on AMD's.
const GLOBAL: u16 = 1;

/// Builds one LLVM module.
pub struct Emitter<'c> {
    pub context: &'c Context,
    pub builder: Builder<'c>,
    pub module: Module<'c>,
    pub target: Target,
}

/// Ends the compilation with an internal error, because `what` should not have reached the lowering.
pub fn reject(what: impl Display) -> ! {
    llvm::abandon(format!("cannot lower {what}"))
}

/// Unwraps a result of inkwell's, or ends the compilation with its error.
pub fn ok<T>(result: Result<T, impl Display>) -> T {
    result.unwrap_or_else(|error| llvm::abandon(error.to_string()))
}

/// The instruction that computes `value`, which must not be a constant.
pub fn instruction(value: Val<'_>) -> InstructionValue<'_> {
    value.as_instruction_value().unwrap_or_else(|| reject("a constant in place of an instruction"))
}

/// A right-hand operand: a value, or a Rust number that takes the type of the left operand.
pub trait Operand<'c> {
    fn to_value(self, e: &Emitter<'c>, left: Val<'c>) -> Val<'c>;
}

impl<'c> Operand<'c> for Val<'c> {
    fn to_value(self, _: &Emitter<'c>, _: Val<'c>) -> Val<'c> {
        self
    }
}

macro_rules! number_operands {
    ($($number:ty => $constant:ident,)*) => {$(
        impl<'c> Operand<'c> for $number {
            fn to_value(self, e: &Emitter<'c>, left: Val<'c>) -> Val<'c> {
                e.$constant(left.get_type(), self as _)
            }
        }
    )*};
}

number_operands!(i32 => const_int, u32 => const_int, u64 => const_int, f64 => const_float,);

macro_rules! binary_instructions {
    ($($name:ident $opcode:ident,)*) => {$(
        pub fn $name(&self, left: Val<'c>, right: impl Operand<'c>) -> Val<'c> {
            let [left, right] = self.operands(left, right);
            ok(self.builder.build_binop(Opcode::$opcode, left, right, ""))
        }
    )*};
}

macro_rules! binary_intrinsics {
    ($($name:ident $intrinsic:literal,)*) => {$(
        pub fn $name(&self, left: Val<'c>, right: impl Operand<'c>) -> Val<'c> {
            self.lanewise(concat!("llvm.", $intrinsic), self.operands(left, right))
        }
    )*};
}

macro_rules! integer_comparisons {
    ($($name:ident $predicate:ident,)*) => {$(
        pub fn $name(&self, left: Val<'c>, right: impl Operand<'c>) -> Val<'c> {
            self.icmp(IntPredicate::$predicate, left, right)
        }
    )*};
}

impl<'c> Emitter<'c> {
    pub fn new(context: &'c Context, target: Target) -> Result<Self> {
        let module = llvm::create_module(context, "iris", target)?;
        Ok(Self { context, module, builder: context.create_builder(), target })
    }

    /// Whether the code runs on the CPU, as that of simt does too.
    pub fn is_host(&self) -> bool {
        self.target.cpu_level().is_some()
    }

    // Types.

    pub fn int(&self, bits: u32) -> Ty<'c> {
        ok(self.context.custom_width_int_type(ok(bits.try_into()))).into()
    }

    pub fn ptr(&self, address_space: u16) -> Ty<'c> {
        self.context.ptr_type(AddressSpace::from(address_space)).into()
    }

    /// The type of a register that holds `scalar`. A `bool` is an `i1`, and a 16-bit float is an `i16` of its bits.
    pub fn ty(&self, scalar: Scalar) -> Ty<'c> {
        match scalar {
            Scalar::Bool => self.int(1),
            Scalar::F32 => self.context.f32_type().into(),
            Scalar::F64 => self.context.f64_type().into(),
            Scalar::Ptr => self.ptr(if self.is_host() { 0 } else { GLOBAL }),
            _ => self.int(8 * scalar.bytes()),
        }
    }

    /// The type of `scalar` in memory. It differs from a register's only for `bool`, which is a byte.
    pub fn stored_ty(&self, scalar: Scalar) -> Ty<'c> {
        self.ty(if scalar == Scalar::Bool { Scalar::U8 } else { scalar })
    }

    /// LLVM's own type for a 16-bit float, which a few instructions need in place of its bits.
    pub fn half_ty(&self, half: Scalar) -> Ty<'c> {
        if half == Scalar::F16 { self.context.f16_type() } else { self.context.bf16_type() }.into()
    }

    pub fn signature(
        &self,
        result: Option<Ty<'c>>,
        params: impl Iterator<Item = Ty<'c>>,
    ) -> FunctionType<'c> {
        let params: Vec<_> = params.map(Into::into).collect();
        match result {
            Some(ty) => ty.fn_type(&params, false),
            None => self.context.void_type().fn_type(&params, false),
        }
    }

    // Constants.

    pub fn poison(&self, ty: Ty<'c>) -> Val<'c> {
        match ty {
            Ty::IntType(ty) => ty.get_poison().into(),
            Ty::FloatType(ty) => ty.get_poison().into(),
            Ty::PointerType(ty) => ty.get_poison().into(),
            Ty::VectorType(ty) => ty.get_poison().into(),
            other => other.const_zero(),
        }
    }

    /// The low bits of `bits`, in every lane of `ty`.
    pub fn const_int(&self, ty: Ty<'c>, bits: u128) -> Val<'c> {
        let words = [bits as u64, (bits >> 64) as u64];
        let lane = lane_type(ty).into_int_type().const_int_arbitrary_precision(&words).into();
        lanes_of(ty).map_or(lane, |lanes| self.splat(lane, lanes))
    }

    /// `value`, in every lane of `ty`.
    pub fn const_float(&self, ty: Ty<'c>, value: f64) -> Val<'c> {
        let lane = lane_type(ty).into_float_type().const_float(value).into();
        lanes_of(ty).map_or(lane, |lanes| self.splat(lane, lanes))
    }

    pub fn constant(&self, Constant { scalar, bits }: Constant) -> Val<'c> {
        match scalar {
            Scalar::Bool => self.bool(bits != 0),
            Scalar::Ptr => self.convert(Opcode::IntToPtr, self.u64(bits as u64), self.ty(scalar)),
            _ => self.bitcast(self.const_int(self.int(8 * scalar.bytes()), bits), self.ty(scalar)),
        }
    }

    pub fn bool(&self, value: bool) -> Val<'c> {
        self.const_int(self.int(1), value.into())
    }

    pub fn u32(&self, value: u32) -> Val<'c> {
        self.const_int(self.int(32), value.into())
    }

    pub fn u64(&self, value: u64) -> Val<'c> {
        self.const_int(self.int(64), value.into())
    }

    // Arithmetic as LLVM defines it. For the IR's operations, see `arithmetic.rs`.

    binary_instructions! {
        add Add, sub Sub, mul Mul, udiv UDiv, sdiv SDiv, urem URem, srem SRem,
        and And, or Or, xor Xor, shl Shl, lshr LShr, ashr AShr,
        fadd FAdd, fsub FSub, fmul FMul, fdiv FDiv,
    }

    binary_intrinsics!(umin "umin", umax "umax", smin "smin", smax "smax", saturating_sub "usub.sat",);

    integer_comparisons!(eq EQ, ne NE, ult ULT, ugt UGT, uge UGE, slt SLT,);

    /// Two operands, as values with the same number of lanes.
    fn operands(&self, left: Val<'c>, right: impl Operand<'c>) -> [Val<'c>; 2] {
        self.broadcast([left, right.to_value(self, left)])
    }

    pub fn not(&self, value: Val<'c>) -> Val<'c> {
        self.xor(value, -1)
    }

    pub fn neg(&self, value: Val<'c>) -> Val<'c> {
        self.sub(value.get_type().const_zero(), value)
    }

    /// Rounds `value` down to a multiple of `step`, which is a power of two.
    pub fn round_down(&self, value: Val<'c>, step: u32) -> Val<'c> {
        self.and(value, !u64::from(step - 1))
    }

    pub fn icmp(&self, predicate: IntPredicate, left: Val<'c>, right: impl Operand<'c>) -> Val<'c> {
        let builder = &self.builder;
        match self.operands(left, right) {
            [Val::IntValue(x), Val::IntValue(y)] => ok(builder.build_int_compare(predicate, x, y, "")).into(),
            [Val::VectorValue(x), Val::VectorValue(y)] => {
                ok(builder.build_int_compare(predicate, x, y, "")).into()
            }
            [x @ Val::PointerValue(_), y] => self.icmp(predicate, self.address(x), self.address(y)),
            _ => reject("an integer comparison of other types"),
        }
    }

    pub fn fcmp(&self, test: FloatPredicate, left: Val<'c>, right: impl Operand<'c>) -> Val<'c> {
        let builder = &self.builder;
        match self.operands(left, right) {
            [Val::FloatValue(x), Val::FloatValue(y)] => {
                ok(builder.build_float_compare(test, x, y, "")).into()
            }
            [Val::VectorValue(x), Val::VectorValue(y)] => {
                ok(builder.build_float_compare(test, x, y, "")).into()
            }
            _ => reject("a float comparison of other types"),
        }
    }

    pub fn select(&self, condition: Val<'c>, then: Val<'c>, otherwise: impl Operand<'c>) -> Val<'c> {
        let [then, otherwise] = self.operands(then, otherwise);
        if let Val::IntValue(condition) = condition {
            return ok(self.builder.build_select(condition, then, otherwise, ""));
        }
        let [condition, then, otherwise] = self.broadcast([condition, then, otherwise]);
        ok(self.builder.build_select(condition.into_vector_value(), then, otherwise, ""))
    }

    /// `value`, with arbitrary but fixed bits in place of any poison. It costs no machine instruction.
    pub fn freeze(&self, value: Val<'c>) -> Val<'c> {
        // SAFETY: the builder and the value are live, and belong to one context. inkwell has no method for this.
        unsafe { Val::new(LLVMBuildFreeze(self.builder.as_mut_ptr(), value.as_value_ref(), c"".as_ptr())) }
    }

    // Conversions.

    /// Converts each lane to the type `element`.
    pub fn convert(&self, opcode: Opcode, value: Val<'c>, element: Ty<'c>) -> Val<'c> {
        ok(self.builder.build_cast(opcode, value, self.like(element, value), ""))
    }

    /// The same bits as a value of the whole type `ty`, which may have another number of lanes.
    pub fn bitcast(&self, value: Val<'c>, ty: Ty<'c>) -> Val<'c> {
        ok(self.builder.build_bit_cast(value, ty, ""))
    }

    /// The same bits, with each lane as the type `element`.
    pub fn reinterpret(&self, value: Val<'c>, element: Ty<'c>) -> Val<'c> {
        self.bitcast(value, self.like(element, value))
    }

    /// Truncates integers, or extends them with zeros.
    pub fn resize(&self, value: Val<'c>, bits: u32) -> Val<'c> {
        self.resize_with(Opcode::ZExt, value, bits)
    }

    /// Truncates integers, or extends their signs.
    pub fn resize_signed(&self, value: Val<'c>, bits: u32) -> Val<'c> {
        self.resize_with(Opcode::SExt, value, bits)
    }

    fn resize_with(&self, extension: Opcode, value: Val<'c>, bits: u32) -> Val<'c> {
        let narrows = matches!(lane_type(value.get_type()), Ty::IntType(ty) if ty.get_bit_width() > bits);
        // LLVM makes no instruction for a cast to the same type.
        self.convert(if narrows { Opcode::Trunc } else { extension }, value, self.int(bits))
    }

    /// A pointer as a `u64`.
    pub fn address(&self, pointer: Val<'c>) -> Val<'c> {
        self.convert(Opcode::PtrToInt, pointer, self.int(64))
    }

    /// Converts a register of type `scalar` to its [`stored_ty`](Self::stored_ty).
    pub fn stored(&self, scalar: Scalar, value: Val<'c>) -> Val<'c> {
        if scalar == Scalar::Bool { self.resize(value, 8) } else { value }
    }

    /// The inverse of [`stored`](Self::stored).
    pub fn loaded(&self, scalar: Scalar, value: Val<'c>) -> Val<'c> {
        if scalar == Scalar::Bool { self.ne(value, 0) } else { value }
    }

    // Calls and annotations.

    pub fn call(&self, function: FunctionValue<'c>, args: &[Val<'c>]) -> CallSiteValue<'c> {
        let args: Vec<_> = args.iter().map(|&arg| arg.into()).collect();
        ok(self.builder.build_call(function, &args, ""))
    }

    /// The result of `call`. If the function returns nothing, it is a placeholder that must not be used.
    pub fn result_of(&self, call: CallSiteValue<'c>) -> Val<'c> {
        call.try_as_basic_value().basic().unwrap_or_else(|| self.poison(self.int(1)))
    }

    /// Calls the function at `pointer`.
    pub fn call_pointer(&self, pointer: Val<'c>, result: Option<Ty<'c>>, args: &[Val<'c>]) -> Val<'c> {
        let signature = self.signature(result, args.iter().map(Val::get_type));
        let args: Vec<_> = args.iter().map(|&arg| arg.into()).collect();
        let call = self.builder.build_indirect_call(signature, pointer.into_pointer_value(), &args, "");
        self.result_of(ok(call))
    }

    /// Declares an intrinsic, for the types `overloads`.
    pub fn declare_intrinsic(&self, name: &str, overloads: &[Ty<'c>]) -> FunctionValue<'c> {
        let function = Intrinsic::find(name).and_then(|found| found.get_declaration(&self.module, overloads));
        ok(function.ok_or_else(|| format!("LLVM has no intrinsic {name}")))
    }

    /// Calls an intrinsic that has one signature.
    pub fn intrinsic(&self, name: &str, args: &[Val<'c>]) -> Val<'c> {
        self.overloaded(name, &[], args)
    }

    /// Calls the version of an intrinsic for the types `overloads`.
    pub fn overloaded(&self, name: &str, overloads: &[Ty<'c>], args: &[Val<'c>]) -> Val<'c> {
        self.result_of(self.call(self.declare_intrinsic(name, overloads), args))
    }

    /// Calls an intrinsic whose operands and result all have one type.
    pub fn lanewise<const N: usize>(&self, name: &str, args: [Val<'c>; N]) -> Val<'c> {
        let args = self.broadcast(args);
        self.overloaded(name, &[args[0].get_type()], &args)
    }

    /// One of LLVM's attributes by name, such as `cold`, or `align` with its number.
    pub fn attribute(&self, name: &str, number: u64) -> Attribute {
        self.context.create_enum_attribute(Attribute::get_named_enum_kind_id(name), number)
    }

    /// Gives the current function an attribute that only one of LLVM's back ends knows.
    pub fn set_attribute(&self, name: &str, value: &str) {
        let attribute = self.context.create_string_attribute(name, value);
        self.function().add_attribute(AttributeLoc::Function, attribute);
    }

    /// Attaches metadata that is a list of constants, such as `nontemporal`.
    pub fn annotate(&self, instruction: InstructionValue<'c>, kind: &str, values: &[Val<'c>]) {
        let node = self.context.metadata_node(&values.iter().map(|&value| value.into()).collect::<Vec<_>>());
        ok(instruction.set_metadata(node, self.context.get_kind_id(kind)));
    }
}
