//! Operators, casts and the methods of numbers.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{BinOp, Expr, ExprBinary, Ident, Lit, Result, UnOp};

use super::source::Source;
use super::spans::SpanRange;
use super::{Translator, Twin, unsupported};

impl Translator {
    pub(super) fn operator(&mut self, expression: &mut Expr) -> Result<Twin> {
        let spans = SpanRange::of(expression);
        match expression {
            Expr::Unary(unary) => {
                let operator = unary.op;
                let name = match operator {
                    UnOp::Neg(_) => "neg",
                    UnOp::Not(_) => "not",
                    _ if self.expression(&mut unary.expr)?.constant => return Ok(Twin::constant(unary)),
                    _ => return Err(unsupported(operator, "`*` on a run-time value", "")),
                };
                self.operation(name, spans, vec![&mut unary.expr], |x| quote!(#operator #(#x)*))
            }
            Expr::Cast(cast) => {
                let (keyword, ty) = (cast.as_token, &cast.ty);
                self.operation("cast", spans, vec![&mut cast.expr], |x| quote!(#(#x)* #keyword #ty))
            }
            Expr::Binary(binary) if matches!(binary.op, BinOp::And(_) | BinOp::Or(_)) => {
                self.short_circuit(binary)
            }
            Expr::Binary(binary) if is_compound(binary.op) => self.compound_assignment(expression),
            Expr::Binary(binary) => {
                let operator = binary.op;
                let operands = vec![&mut *binary.left, &mut *binary.right];
                let twin = self.operation(operation_name(operator), spans, operands, |x| {
                    let (left, right) = (&x[0], &x[1]);
                    quote!(#left #operator #right)
                })?;
                if can_fault(binary) {
                    *expression = checked_division(binary, spans);
                }
                Ok(twin)
            }
            other => self.expression(other),
        }
    }

    /// Translates one operation. `plain` writes it in Rust, for a branch of the twin that never runs. From that
    /// branch rustc checks the operands and infers the type of the result.
    pub(super) fn operation(
        &mut self,
        name: &str,
        spans: SpanRange,
        operands: Vec<&mut Expr>,
        plain: impl FnOnce(&[TokenStream]) -> TokenStream,
    ) -> Result<Twin> {
        let held =
            operands.iter().enumerate().map(|(position, operand)| SpanRange::of(operand).operand(position));
        let (variables, values): (Vec<Ident>, Vec<TokenStream>) = held.unzip();
        let twins = self.operands(operands)?;
        if twins.iter().all(|twin| twin.constant) {
            return Ok(Twin::constant(&TokenStream::new()));
        }
        let (witness, result, name) = (plain(&values), self.new_register(), format_ident!("{name}"));
        let (tokens, sources) =
            (twins.iter().map(|twin| &twin.tokens), twins.iter().map(|twin| &twin.source));
        let record = quote_spanned! {spans.first=>
            ::iris::__private::operate(::iris::__private::Operation::#name, #result, &[#(#sources),*], &[#(::iris::__private::operand(&#values)),*])
        };
        let tokens = quote! {
            match (#((#tokens,),)*) { (#(#variables,)*) => if ::iris::__private::NEVER { #witness } else { #record } }
        };
        Ok(Twin::new(spans.cover(tokens), Source::Register(result)))
    }
}

pub(super) fn is_compound(operator: BinOp) -> bool {
    let text = operator.to_token_stream().to_string();
    text.ends_with('=') && !matches!(&*text, "==" | "!=" | "<=" | ">=")
}

/// The variant of `iris::__private::Operation` for an operator, or for its compound assignment.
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

/// Whether `binary` is a division that can fault. A literal divisor cannot, since rustc refuses a literal zero.
pub(super) fn can_fault(binary: &ExprBinary) -> bool {
    let by_literal =
        matches!(&*binary.right, Expr::Lit(literal) if matches!(literal.lit, Lit::Int(_) | Lit::Float(_)));
    matches!(operation_name(binary.op), "div" | "rem") && !by_literal
}

/// A division that faults where Rust's would panic, so that the reference device reports it as the others do.
fn checked_division(binary: &ExprBinary, spans: SpanRange) -> Expr {
    let ExprBinary { left, op, right, .. } = binary;
    let ((dividend, dividend_value), (divisor, divisor_value)) =
        (SpanRange::of(left).operand(0), SpanRange::of(right).operand(1));
    let check = division_check(spans, &dividend_value, &divisor_value);
    Expr::Verbatim(spans.cover(quote! {
        match ((#left,), (#right,)) { (#dividend, mut #divisor) => { #check #dividend_value #op #divisor_value } }
    }))
}

pub(super) fn division_check(
    spans: SpanRange,
    dividend: &impl ToTokens,
    divisor: &TokenStream,
) -> TokenStream {
    quote_spanned!(spans.first=> ::iris::__private::check_division(&#dividend, &mut #divisor);)
}
