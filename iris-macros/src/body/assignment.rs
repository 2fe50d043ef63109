//! Assignment to variables, to their fields and to elements of views.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::visit::Visit;
use syn::{Expr, ExprAssign, ExprBinary, ExprField, Result, parse_quote};

use super::expression::element_call;
use super::operator::{can_fault, division_check, is_compound, operation_name};
use super::source::{Register, Source, member_name};
use super::spans::SpanRange;
use super::{Translator, Twin, unsupported};

/// A variable, or a field of one.
struct Slot {
    register: Register,
    name: String,
    path: Vec<String>,
}

impl Translator {
    pub(super) fn assignment(&mut self, expression: &mut Expr) -> Result<Twin> {
        let Expr::Assign(ExprAssign { left, eq_token, right, .. }) = expression else {
            return self.expression(expression);
        };
        if let Expr::Index(indexing) = without_groups(left) {
            *expression = element_call("write_element", indexing, Some(right));
            return self.expression(expression);
        }
        let Twin { tokens, source, .. } = self.expression(right)?;
        // `(a, b) = (b, a)` must read both before it writes either.
        let held = self.new_register();
        let (first, writes) = (self.assigned.len(), self.write(left, &Source::Register(held))?);
        let twin = quote!({ #left #eq_token #tokens; ::iris::__private::bind(#held, "", &#source); #writes });
        self.track(expression, first);
        Ok(Twin::effect(twin))
    }

    /// Makes the plain `assignment` notify the trackers of its variables, which `self.assigned` lists from `first` on.
    fn track(&self, assignment: &mut Expr, first: usize) {
        let (spans, after) = (SpanRange::of(assignment), self.after_assignments(first));
        if !after.is_empty() {
            *assignment = Expr::Verbatim(spans.cover(quote!({ #assignment; #after })));
        }
    }

    pub(super) fn compound_assignment(&mut self, expression: &mut Expr) -> Result<Twin> {
        let spans = SpanRange::of(expression);
        let Expr::Binary(binary) = expression else { return self.expression(expression) };
        if let Expr::Index(_) = without_groups(&binary.left) {
            *expression = update_element(binary);
            return self.expression(expression);
        }
        let can_fault = can_fault(binary);
        let ExprBinary { left, op, right, .. } = binary;
        let (variable, value) = SpanRange::of(right).operand(1);
        let Twin { tokens, source, .. } = self.expression(right)?;
        let (current, result) = (self.expression(left)?.source, self.new_register());
        let (first, write) = (self.assigned.len(), self.write(left, &Source::Register(result))?);
        let name = format_ident!("{}", operation_name(*op));
        let operand = quote_spanned!(spans.first=> ::iris::__private::operand);
        let record = quote_spanned! {spans.first=>
            ::iris::__private::update(::iris::__private::Operation::#name, #result, &[#current, #source], &[#operand(&#left), #operand(&#value)]);
        };
        let twin = quote!(match (#tokens,) { #variable => { if ::iris::__private::NEVER { #left #op #value; } #record #write } });
        if can_fault {
            let check = division_check(spans, left, &value);
            *expression =
                Expr::Verbatim(quote!(match (#right,) { mut #variable => { #check #left #op #value; } }));
        }
        self.track(expression, first);
        Ok(Twin::effect(twin))
    }

    /// The statements that record the assignment of `source` to `target`.
    fn write(&mut self, target: &Expr, source: &Source) -> Result<TokenStream> {
        match target {
            Expr::Infer(_) => Ok(TokenStream::new()),
            Expr::Tuple(tuple) => {
                let parts = tuple.elems.iter().enumerate();
                parts.map(|(index, part)| self.write(part, &source.field(index))).collect()
            }
            _ => {
                let Slot { register, name, path } = self.slot(target)?;
                self.assigned.push(register);
                let span = SpanRange::of(target).first;
                let owner = match without_groups(target) {
                    Expr::Field(ExprField { base, .. }) => {
                        let source = self.expression(&mut base.clone())?.source;
                        Some(quote_spanned!(span=> ::iris::__private::expect_type(&#source, &#base);))
                    }
                    _ => None,
                };
                let assign = quote_spanned!(span=> ::iris::__private::assign);
                Ok(
                    quote_spanned!(span=> #owner #assign(#register, #name, &[#(#path),*], &#source, &#target);),
                )
            }
        }
    }

    fn slot(&self, target: &Expr) -> Result<Slot> {
        match without_groups(target) {
            Expr::Field(field) => {
                let mut slot = self.slot(&field.base)?;
                slot.path.push(member_name(&field.member));
                Ok(slot)
            }
            Expr::Path(path)
                if let Some(name) = path.path.get_ident()
                    && let Some(variable) = self.lookup(name) =>
            {
                // A comptime value has no register. It is never `mut`, so rustc reports the assignment.
                let register = variable.register.unwrap_or_default();
                Ok(Slot { register, name: name.to_string(), path: Vec::new() })
            }
            other => Err(unsupported(
                other,
                "this as the target of an assignment",
                "assign to a variable or to `view[i]`",
            )),
        }
    }
}

fn without_groups(expression: &Expr) -> &Expr {
    match expression {
        Expr::Paren(inner) => without_groups(&inner.expr),
        Expr::Group(inner) => without_groups(&inner.expr),
        other => other,
    }
}

/// Rewrites `view[i] += x` as a load, the operation and a store. As in Rust, `x`, `view` and `i` are evaluated once, in
/// that order.
fn update_element(ExprBinary { left, op, right, .. }: &ExprBinary) -> Expr {
    let Expr::Index(indexing) = without_groups(left) else { return (**left).clone() };
    let (base, index, first) = (&indexing.expr, &indexing.index, SpanRange::of(left).first);
    let [operand, view, position, element] =
        ["operand", "view", "position", "element"].map(|name| format_ident!("__{name}", span = first));
    let indexing =
        syn::ExprIndex { expr: parse_quote!(#view), index: parse_quote!(#position), ..indexing.clone() };
    parse_quote!({
        let (#operand, #view, #position) = (#right, #base, #index);
        let mut #element = #indexing;
        #element #op #operand;
        #indexing = #element;
    })
}

/// Whether evaluating `expression` can change a variable.
pub(super) fn assigns(expression: &Expr) -> bool {
    struct Search(bool);
    impl Visit<'_> for Search {
        fn visit_expr(&mut self, part: &Expr) {
            self.0 |= matches!(part, Expr::Assign(_))
                || matches!(part, Expr::Binary(binary) if is_compound(binary.op));
            syn::visit::visit_expr(self, part);
        }
    }
    let mut search = Search(false);
    search.visit_expr(expression);
    search.0
}
