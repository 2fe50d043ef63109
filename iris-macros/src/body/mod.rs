//! Checks a function's body against the kernel language, and writes its staged twin.
//!
//! The twin is the same Rust, run once on dummy values of the same types, so rustc infers both alike and merges
//! their errors. What a dummy stands for is kept beside it, in numbered registers. Variables, constants, fields,
//! tuples and calls stay as the user wrote them; only operators and control flow are replaced.

mod assignment;
mod call;
mod control;
mod expression;
mod log;
mod loops;
mod macros;
mod operator;
mod source;
mod spans;
mod statement;
mod variables;
mod vocabulary;

use std::collections::BTreeSet;

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Block, Error, FnArg, Ident, Label, Lifetime, Result, ReturnType, Signature, parse_quote};

use source::{Register, Source};
use variables::VariableKind;
pub use vocabulary::{associated_marker, method_marker};

/// Rewrites `body` so that it records IR when a kernel that is being staged calls it, and else runs as written.
/// `comptime` says which of the signature's inputs are marked so.
pub fn add_twin(signature: &Signature, comptime: &[bool], body: &mut Block) -> Result<()> {
    let mut translator = Translator::default();
    let parameters = translator.parameters(signature, comptime)?;
    let twin = translator.function_body(signature, body)?;
    body.stmts.splice(..0, translator.companions(0..translator.variables.len()));
    let markers = translator.method_markers();
    let (name, inputs) = (signature.ident.to_string(), signature.inputs.len());
    let registers = translator.registers;
    let stmts = std::mem::take(&mut body.stmts);
    body.stmts = vec![parse_quote! {
        #[allow(warnings, clippy::all, clippy::pedantic, clippy::nursery, clippy::restriction)]
        if let ::core::option::Option::Some(__frame) = ::iris::stage::enter(#name, #inputs, #registers) {
            #markers
            #parameters
            return #twin;
        };
    }];
    body.stmts.extend(stmts);
    Ok(())
}

/// The staged form of an expression.
struct Twin {
    tokens: TokenStream,
    source: Source,
    /// Made only of literals, outside paths and comptime values, so `tokens` is the expression itself.
    constant: bool,
    /// Plainly never gives a value, so it must fit any type.
    diverges: bool,
}

impl Twin {
    fn new(tokens: TokenStream, source: Source) -> Self {
        Self { tokens, source, constant: false, diverges: false }
    }

    fn constant(native: &impl ToTokens) -> Self {
        Self { constant: true, ..Self::effect(native.to_token_stream()) }
    }

    /// An expression whose value, if it has one, is `()`.
    fn effect(tokens: TokenStream) -> Self {
        Self::new(tokens, Source::Known)
    }

    fn diverging(self, diverges: bool) -> Self {
        Self { diverges, ..self }
    }
}

/// Whether anything reads an expression's value.
#[derive(Clone, Copy, Default, PartialEq)]
enum Demand {
    #[default]
    Value,
    Effect,
}

struct Variable {
    name: Ident,
    /// `None` for a comptime value.
    register: Option<Register>,
    kind: VariableKind,
}

/// A construct that `break`, `continue` or `return` can leave.
#[derive(Default)]
struct Target {
    kind: TargetKind,
    label: Option<Lifetime>,
    /// Names the construct, and holds its value.
    register: Register,
    demand: Demand,
    is_left: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum TargetKind {
    #[default]
    Function,
    Block,
    /// `round` names one pass through the body, which `continue` leaves.
    Loop {
        round: Register,
    },
}

impl Target {
    fn new(kind: TargetKind, label: &Option<Label>, register: Register, demand: Demand) -> Self {
        Self { kind, label: label.as_ref().map(|label| label.name.clone()), register, demand, is_left: false }
    }
}

#[derive(Default)]
struct Translator {
    variables: Vec<Variable>,
    /// Register zero is the function's result.
    registers: u32,
    /// Every register that has been assigned to, in order and with repeats.
    assigned: Vec<Register>,
    /// The calls of the expression at hand, in the order in which they run.
    calls: Vec<TokenStream>,
    /// Statements that prove those calls to be of device functions.
    proofs: Vec<TokenStream>,
    methods: BTreeSet<String>,
    returns: Target,
    targets: Vec<Target>,
    /// How many regions enclose the expression at hand. A jump is recorded, then leaves the innermost region.
    regions: u32,
}

impl Translator {
    fn parameters(&mut self, signature: &Signature, comptime: &[bool]) -> Result<TokenStream> {
        self.registers = 1;
        let mut bindings = TokenStream::new();
        for (index, (input, &is_comptime)) in signature.inputs.iter().zip(comptime).enumerate() {
            let pattern = match input {
                FnArg::Typed(typed) => (*typed.pat).clone(),
                FnArg::Receiver(receiver) if receiver.mutability.is_some() => {
                    return Err(unsupported(receiver, "`mut self`", "take `self` and return the new value"));
                }
                FnArg::Receiver(syn::Receiver { self_token, .. }) => parse_quote!(#self_token),
            };
            let source = Source::Argument(index);
            if is_comptime {
                let name = pattern.to_token_stream().to_string();
                bindings.extend(quote!(::iris::stage::require_comptime(#index, #name);));
            }
            if let syn::Pat::Ident(syn::PatIdent { ident, .. }) = &pattern {
                bindings.extend(quote!(::iris::stage::expect_type(&#source, &#ident);));
            }
            bindings.extend(self.bind(&pattern, &source, is_comptime)?);
        }
        Ok(bindings)
    }

    fn function_body(&mut self, signature: &Signature, body: &mut Block) -> Result<TokenStream> {
        let (demand, output) = match &signature.output {
            ReturnType::Default => (Demand::Effect, quote!(())),
            ReturnType::Type(_, output) => (Demand::Value, output.to_token_stream()),
        };
        let region = self.open_region();
        let Twin { tokens, source, .. } = self.block(body, demand)?;
        if !self.returns.is_left {
            return Ok(quote!({ __frame.returns(&#source); #tokens }));
        }
        let outcome = self.returns.register.outcome();
        let new = quote_spanned!(output.span()=> ::iris::stage::Outcome::<#output>::new);
        Ok(quote!({
            let #outcome = #new(0);
            ::iris::stage::open_scope(0, &[]);
            #region: { let __value = #tokens; #outcome.give(&#source, __value); }
            ::iris::stage::close_scope();
            __frame.returns(&::iris::stage::Source::Register(0));
            #outcome.take()
        }))
    }

    fn new_register(&mut self) -> Register {
        self.registers += 1;
        Register(self.registers - 1)
    }

    /// Translates with `inside`, then forgets the variables that it declared.
    fn scoped<T>(&mut self, inside: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.variables.len();
        let result = inside(self);
        self.variables.truncate(outer);
        result
    }

    /// Translates with `inside`, and also gives the statements that must run before its twin does.
    fn with_preamble<T>(&mut self, inside: impl FnOnce(&mut Self) -> Result<T>) -> Result<(TokenStream, T)> {
        let (outer_calls, outer_proofs) = (self.calls.len(), self.proofs.len());
        let result = inside(self)?;
        let (calls, proofs) = (self.calls.split_off(outer_calls), self.proofs.split_off(outer_proofs));
        let announcement = (!calls.is_empty()).then(|| quote!(::iris::stage::announce(&[#(#calls),*]);));
        Ok((quote!(#(#proofs)* #announcement), result))
    }

    /// Translates a construct with `inside`, and also lists the outer variables that it assigns to.
    fn with_assigned<T>(&mut self, inside: impl FnOnce(&mut Self) -> Result<T>) -> Result<(TokenStream, T)> {
        let (first_inner, earlier) = (Register(self.registers), self.assigned.len());
        let result = inside(self)?;
        let outer: BTreeSet<_> =
            self.assigned[earlier..].iter().filter(|slot| **slot < first_inner).collect();
        let outer = outer.into_iter();
        Ok((quote!(&[#(#outer),*]), result))
    }

    fn open_region(&mut self) -> Lifetime {
        self.regions += 1;
        self.region()
    }

    fn close_region(&mut self) {
        self.regions -= 1;
    }

    fn region(&self) -> Lifetime {
        Lifetime::new(&format!("'__region{}", self.regions), Span::call_site())
    }

    fn lookup(&self, name: &Ident) -> Option<&Variable> {
        let named = || self.variables.iter().rev().filter(|variable| variable.name == *name);
        named().find(|variable| spans::same_hygiene(&variable.name, name)).or_else(|| named().next())
    }
}

/// The one error for something that Rust has and kernels do not.
fn unsupported(what: impl ToTokens, name: &str, advice: &str) -> Error {
    let advice = if advice.is_empty() { String::new() } else { format!("; {advice}") };
    Error::new_spanned(what, format!("a kernel cannot use {name}{advice}"))
}
