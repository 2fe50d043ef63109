//! Every kind of operation passes the vendors' assemblers and linkers.

use iris_compiler::ir::*;

use crate::assembly::{LOAD_CACHES, STORE_CACHES, Stack, check_code_objects, check_with_ptxas};
use crate::kernels::{ATOMICS, copy_block, kernel, one, orderings, permute, put, reductions};

const NUMBERS: [Scalar; 14] = {
    use Scalar::*;
    [I8, I16, I32, I64, I128, U8, U16, U32, U64, U128, F16, BF16, F32, F64]
};

/// Two lanes for each thread, so that vectors are tried and the code stays short.
const PAIRS: Shape = Shape::line(6);

#[test]
fn every_kind_of_operation_links_for_amd() {
    samples().iter().for_each(|(kernel, stack)| check_code_objects(kernel, *stack));
}

#[test]
#[ignore = "needs ptxas"]
fn every_kind_of_operation_assembles_for_nvidia() {
    samples().iter().for_each(|(kernel, stack)| check_with_ptxas(kernel, *stack));
}

fn samples() -> Vec<(Kernel, Stack)> {
    use Scalar::*;
    let (square, transpose) =
        (Shape { rows: 128, cols: 128 }, Permutation { offset: 0, row_step: 1, col_step: 128 });
    let modified = [(U8, 2048), (F16, 1024), (U8, 6), (F64, 512), (Bool, 12)]
        .into_iter()
        .zip(LOAD_CACHES)
        .zip(STORE_CACHES);
    let mut kernels: Vec<_> =
        modified.map(|(((element, lanes), load), store)| put(element, lanes, load, store)).collect();
    kernels.extend([parameters(), atomics(), copy_block(BF16, Shape { rows: 32, cols: 64 })]);
    kernels.extend([F32, I8, F64, U128].map(|element| reductions(element, Shape::line(1024))));
    kernels.extend([F16, F32].map(|element| permute(element, square, square, transpose)));
    kernels.extend(NUMBERS.map(arithmetic));
    let huge =
        [put(U16, 65_536, LoadCache::Streaming, StoreCache::Streaming), reductions(F32, Shape::line(65_536))];
    let in_registers = kernels.into_iter().map(|kernel| (kernel, Stack::Forbidden));
    in_registers.chain(huge.map(|kernel| (kernel, Stack::Allowed))).collect()
}

/// Parameters of each size, in an order that needs padding, and every query.
fn parameters() -> Kernel {
    use Scalar::*;
    kernel([Bool, Ptr, I8, F16, U8, F32, BF16, F64, I16, U32], |k, params| {
        let queries = (0..3).flat_map(|axis| [Query::ProgramId(axis), Query::ProgramCount(axis)]);
        let answers: Vec<_> =
            queries.chain([Query::Rank, Query::WorldSize]).map(|query| k.query(query)).collect();
        for value in params.into_iter().filter(|&value| value != params[1]).chain(answers) {
            let access = one(k.scalar_of(value), params[1]);
            k.effect(Op::Store { access, value, cache: StoreCache::WriteThrough });
        }
    })
}

/// Each atomic operation on each type that it takes, a fence and a wait.
fn atomics() -> Kernel {
    use Scalar::*;
    kernel([Ptr, U64], |k, [address, operand]| {
        let integers =
            [I32, U32, I64, U64].into_iter().flat_map(|element| ATOMICS.map(|atomic| (element, atomic)));
        let floats = [F16, BF16, F32, F64].map(|element| (element, ATOMICS[2]));
        let mut value = k.wait_for(address, operand);
        for (index, (element, (name, make))) in integers.chain(floats).enumerate() {
            let ordering = orderings(name)[index % orderings(name).len()];
            let scope = [Scope::Program, Scope::Device, Scope::System][index % 3];
            let (operand, tile) = (k.cast(value, element), k.dense(element, address, PAIRS));
            k.atomic(tile, make(operand), ordering, scope);
            value = k.atomic(one(element, address), make(operand), ordering, scope);
        }
        k.effect(Op::Fence { ordering: Ordering::AcqRel, scope: Scope::Device });
        k.store(one(F64, address), value);
    })
}

/// Each pure operation that `element` takes, and a cast to each type.
fn arithmetic(element: Scalar) -> Kernel {
    use {BinaryOp::*, UnaryOp::*};
    let (unary, binary): (&[_], &[_]) = if element.is_float() {
        (&[Floor, Ceil, Trunc, Sqrt, Exp, Log, Tanh], &[])
    } else {
        (
            &[Not, CountOnes, LeadingZeros, TrailingZeros],
            &[And, Or, Xor, Shl, Shr, SaturatingAdd, SaturatingSub],
        )
    };
    kernel([Scalar::Ptr; 3], |k, [left, right, destination]| {
        let [left, right, output] = [left, right, destination].map(|base| k.dense(element, base, PAIRS));
        let (x, y) = (k.load(left), k.load(right));
        let mut results: Vec<_> = [Neg, Abs].iter().chain(unary).map(|&op| k.unary(op, x)).collect();
        results
            .extend([Add, Sub, Mul, Div, Rem, Min, Max].iter().chain(binary).map(|&op| k.binary(op, x, y)));
        if element.is_float() {
            results.push(k.lanewise(Op::Fma(x, y, y), element));
        }
        for other in NUMBERS.into_iter().chain([Scalar::Bool]) {
            let converted = k.cast(y, other);
            results.push(k.cast(converted, element));
        }
        let less = k.compare(Comparison::Lt, x, y);
        let first = k.select(less, x, y);
        let sum = results.into_iter().fold(first, |sum, result| k.binary(Add, sum, result));
        k.store(output, sum);
    })
}
