//! Lets the plain function follow the assignments to its variables, as the twin does.
//!
//! Each variable that is assigned to gets a *companion*, an `iris::stage::Assigned`, which is told of each assignment.
//! That is how a tile keeps its lanes on the reference device.

use std::ops::Range;

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::{Expr, Ident, Stmt, parse_quote};

use super::source::Register;
use super::{Translator, Variable};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum VariableKind {
    Immutable,
    Mutable,
    /// `let mut name;`, which cannot be borrowed until it has a value.
    MutableWithoutValue,
    /// Such a variable, after a statement that is certain to give it one.
    MutableWithLateValue,
}

impl Variable {
    fn companion(&self) -> Option<Ident> {
        let Register(number) = self.register.filter(|_| self.kind != VariableKind::Immutable)?;
        Some(format_ident!("__assigned{number}", span = Span::call_site()))
    }

    /// Calls this method of the variable's companion, if it has one.
    fn tell(&self, method: &str) -> Option<TokenStream> {
        let (companion, name) = (self.companion()?, &self.name);
        let method = Ident::new(method, name.span());
        Some(quote_spanned!(name.span()=> ::iris::stage::Assigned::#method(&mut #companion, &mut #name);))
    }
}

impl Translator {
    /// Declares the companions of these variables, once all of their scope has been translated.
    pub(super) fn companions(&self, declared: Range<usize>) -> Vec<Stmt> {
        let is_assigned =
            |variable: &&Variable| variable.register.is_some_and(|own| self.assigned.contains(&own));
        let declare = |variable: &Variable| {
            let companion = variable.companion()?;
            let first = variable.tell("to").filter(|_| variable.kind == VariableKind::Mutable);
            Some(
                quote!(let mut #companion = <::iris::stage::Assigned<_> as ::core::default::Default>::default(); #first),
            )
        };
        let statements = self.variables[declared].iter().filter(is_assigned).filter_map(declare);
        parse_quote!(#(#statements)*)
    }

    /// Notes it if `statement` assigns to a variable of its own block, whose variables start at `first`.
    pub(super) fn note_first_value(&mut self, statement: &Stmt, first: usize) {
        if let Stmt::Expr(Expr::Assign(assignment), _) = statement
            && let Expr::Path(target) = &*assignment.left
            && let Some(variable) =
                self.variables[first..].iter_mut().rfind(|it| target.path.is_ident(&it.name))
            && variable.kind == VariableKind::MutableWithoutValue
        {
            variable.kind = VariableKind::MutableWithLateValue;
        }
    }

    /// What follows the assignments that are listed in [`Translator::assigned`] from `first` on.
    pub(super) fn after_assignments(&self, first: usize) -> TokenStream {
        self.assigned_since(first).filter_map(|variable| variable.tell("to")).collect()
    }

    /// What starts each round of a loop whose assignments are listed from `first` on.
    pub(super) fn start_of_round(&self, first: usize) -> Vec<Stmt> {
        let variables =
            self.assigned_since(first).filter(|variable| variable.kind != VariableKind::MutableWithoutValue);
        let statements = variables.filter_map(|variable| variable.tell("start_round"));
        parse_quote!(#(#statements)*)
    }

    fn assigned_since(&self, first: usize) -> impl Iterator<Item = &Variable> {
        let registers = &self.assigned[first..];
        self.variables.iter().filter(|variable| variable.register.is_some_and(|own| registers.contains(&own)))
    }
}
