//! Tracks the assignments in the plain function, so that a tile keeps its lanes on the reference device.
//!
//! Each variable that is assigned to gets an `iris::__private::Tracker`, which is notified of every assignment.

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
    /// A `let mut name;`, after a statement that is certain to give it a value.
    MutableWithLateValue,
}

impl Variable {
    fn tracker(&self) -> Option<Ident> {
        let Register(number) = self.register.filter(|_| self.kind != VariableKind::Immutable)?;
        Some(format_ident!("__tracker{number}", span = Span::call_site()))
    }

    /// Calls this method of the variable's tracker, if it has one.
    fn notify(&self, method: &str) -> Option<TokenStream> {
        let (tracker, name) = (self.tracker()?, &self.name);
        let method = Ident::new(method, name.span());
        Some(quote_spanned!(name.span()=> ::iris::__private::Tracker::#method(&mut #tracker, &mut #name);))
    }
}

impl Translator {
    /// Declares the trackers of these variables, once all of their scope has been translated.
    pub(super) fn trackers(&self, declared: Range<usize>) -> Vec<Stmt> {
        let is_assigned =
            |variable: &&Variable| variable.register.is_some_and(|own| self.assigned.contains(&own));
        let declare = |variable: &Variable| {
            let tracker = variable.tracker()?;
            let first = variable.notify("assigned").filter(|_| variable.kind == VariableKind::Mutable);
            Some(quote!(let mut #tracker = ::iris::__private::Tracker::new(); #first))
        };
        let statements = self.variables[declared].iter().filter(is_assigned).filter_map(declare);
        parse_quote!(#(#statements)*)
    }

    /// Notes when `statement` gives its first value to a variable of the same block, whose variables start at `first`.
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

    /// The statements that notify the trackers of the assignments in [`Translator::assigned`] from `first` on.
    pub(super) fn after_assignments(&self, first: usize) -> TokenStream {
        self.assigned_since(first).filter_map(|variable| variable.notify("assigned")).collect()
    }

    /// The statements that start each iteration of a loop, whose assignments are listed from `first` on.
    pub(super) fn iteration_prologue(&self, first: usize) -> Vec<Stmt> {
        let variables =
            self.assigned_since(first).filter(|variable| variable.kind != VariableKind::MutableWithoutValue);
        let statements = variables.filter_map(|variable| variable.notify("start_iteration"));
        parse_quote!(#(#statements)*)
    }

    fn assigned_since(&self, first: usize) -> impl Iterator<Item = &Variable> {
        let registers = &self.assigned[first..];
        self.variables.iter().filter(|variable| variable.register.is_some_and(|own| registers.contains(&own)))
    }
}
