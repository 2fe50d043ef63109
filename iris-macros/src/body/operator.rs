//! Operators, casts and the methods of numbers.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{BinOp, Expr, ExprBinary, Ident, Lit, Result, UnOp};

use super::source::Source;
use super::spans::Extent;
use super::{Translator, Twin, unsupported};

impl Translator {
    pub(super) fn operator(&mut self, expression: &mut Expr) -> Result<Twin> {
        let extent = Extent::of(expression);
        match expression {
            Expr::Unary(unary) => {
                let operator = unary.op;
                let name = match operator {
                    UnOp::Neg(_) => "neg",
                    UnOp::Not(_) => "not",
                    _ if self.expression(&mut unary.expr)?.constant => return Ok(Twin::constant(unary)),
                    _ => return Err(unsupported(operator, "`*` on a run-time value", "")),
                };
                self.operation(name, extent, vec![&mut unary.expr], |x| quote!(#operator #(#x)*))
            }
            Expr::Cast(cast) => {
                let (keyword, ty) = (cast.as_token, &cast.ty);
                self.operation("cast", extent, vec![&mut cast.expr], |x| quote!(#(#x)* #keyword #ty))
            }
            Expr::Binary(binary) if matches!(binary.op, BinOp::And(_) | BinOp::Or(_)) => {
                self.short_circuit(binary)
            }
            Expr::Binary(binary) if is_compound(binary.op) => self.compound_assignment(expression),
            Expr::Binary(binary) => {
                let operator = binary.op;
                let operands = vec![&mut *binary.left, &mut *binary.right];
                let twin = self.operation(operation_name(operator), extent, operands, |x| {
                    let (left, right) = (&x[0], &x[1]);
                    quote!(#left #operator #right)
                })?;
                if can_fault(binary) {
                    *expression = checked_division(binary, extent);
                }
                Ok(twin)
            }
            other => self.expression(other),
        }
    }

    /// Records one operation. `native` writes it in Rust, for a branch that never runs: rustc checks the operands
    /// against it, and infers the result's type from it.
    pub(super) fn operation(
        &mut self,
        name: &str,
        extent: Extent,
        operands: Vec<&mut Expr>,
        native: impl FnOnce(&[TokenStream]) -> TokenStream,
    ) -> Result<Twin> {
        let extents =
            operands.iter().enumerate().map(|(position, operand)| Extent::of(operand).operand(position));
        let (variables, values): (Vec<Ident>, Vec<TokenStream>) = extents.unzip();
        let twins = self.operands(operands)?;
        if twins.iter().all(|twin| twin.constant) {
            return Ok(Twin::constant(&TokenStream::new()));
        }
        let (witness, result, name) = (native(&values), self.new_register(), format_ident!("{name}"));
        let (tokens, sources) =
            (twins.iter().map(|twin| &twin.tokens), twins.iter().map(|twin| &twin.source));
        let record = quote_spanned! {extent.first=>
            ::iris::stage::operate(::iris::stage::Operation::#name, #result, &[#(#sources),*], (#(#values,)*))
        };
        let tokens = quote! {
            match (#((#tokens,),)*) { (#(#variables,)*) => if ::iris::stage::NEVER { #witness } else { #record } }
        };
        Ok(Twin::new(extent.cover(tokens), Source::Register(result)))
    }
}

pub(super) fn is_compound(operator: BinOp) -> bool {
    let text = operator.to_token_stream().to_string();
    text.ends_with('=') && !matches!(&*text, "==" | "!=" | "<=" | ">=")
}

/// The variant of `iris::stage::Operation` for an operator, or for its compound assignment.
pub(super) fn operation_name(operator: BinOp) -> &'static str {
    use BinOp::*;
    match operator {
        Add(_) | AddAssign(_) => "add",
        Sub(_) | SubAssign(_) => "sub",
        Mul(_) | MulAssign(_) => "mul",
        Div(_) | DivAssign(_) => "div",
        Rem(_) | RemAssign(_) => "rem",
        BitAnd(_) | BitAndAssign(_) => "bitand",
        BitOr(_) | BitOrAssign(_) => "bitor",
        BitXor(_) | BitXorAssign(_) => "bitxor",
        Shl(_) | ShlAssign(_) => "shl",
        Shr(_) | ShrAssign(_) => "shr",
        Eq(_) => "eq",
        Lt(_) => "lt",
        Le(_) => "le",
        Gt(_) => "gt",
        Ge(_) => "ge",
        _ => "ne",
    }
}

/// rustc itself refuses to divide by a literal zero.
pub(super) fn can_fault(binary: &ExprBinary) -> bool {
    let by_literal =
        matches!(&*binary.right, Expr::Lit(literal) if matches!(literal.lit, Lit::Int(_) | Lit::Float(_)));
    matches!(operation_name(binary.op), "div" | "rem") && !by_literal
}

/// A division that faults where Rust's would panic, so that the reference device reports it as the others do.
fn checked_division(binary: &ExprBinary, extent: Extent) -> Expr {
    let ExprBinary { left, op, right, .. } = binary;
    let ((dividend, dividend_value), (divisor, divisor_value)) =
        (Extent::of(left).operand(0), Extent::of(right).operand(1));
    let check = division_check(extent, &dividend_value, &divisor_value);
    Expr::Verbatim(extent.cover(quote! {
        match ((#left,), (#right,)) { (#dividend, mut #divisor) => { #check #dividend_value #op #divisor_value } }
    }))
}

pub(super) fn division_check(extent: Extent, dividend: &impl ToTokens, divisor: &TokenStream) -> TokenStream {
    quote_spanned!(extent.first=> ::iris::stage::check_division(&#dividend, &mut #divisor);)
}
