//! Checks a function's body against the kernel language, and writes its *twin*: the copy of the body that records IR.
//!
//! The twin runs once, on dummy values of the body's own types. rustc therefore infers the same types in both copies
//! and merges their errors. The IR value that each dummy stands for is kept in a numbered register of the recorder.
//! Variables, constants, fields, tuples and calls stay as the user wrote them. Only operators and control flow change.
//!
//! The translator also edits the original, *plain* body in place, so that it faults as the compiled code does.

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

/// Rewrites `body` to run its twin while a kernel is being staged, and its plain form otherwise. `comptime` says
/// which of the signature's inputs are `#[comptime]`.
pub fn add_twin(signature: &Signature, comptime: &[bool], body: &mut Block) -> Result<()> {
    let mut translator = Translator::default();
    let parameters = translator.parameters(signature, comptime)?;
    let twin = translator.function_body(signature, body)?;
    body.stmts.splice(..0, translator.trackers(0..translator.variables.len()));
    let markers = translator.method_markers();
    let (name, inputs) = (signature.ident.to_string(), signature.inputs.len());
    let registers = translator.registers;
    let dispatch = parse_quote! {
        #[allow(warnings, clippy::all, clippy::pedantic, clippy::nursery, clippy::restriction)]
        if let ::core::option::Option::Some(__frame) = ::iris::__private::enter(#name, #inputs, #registers) {
            #markers
            #parameters
            return #twin;
        };
    };
    body.stmts.insert(0, dispatch);
    Ok(())
}

/// The staged form of an expression.
struct Twin {
    tokens: TokenStream,
    source: Source,
    /// Whether the expression has only literals, outside paths and comptime values. `tokens` is then the original.
    constant: bool,
    /// Whether the expression visibly never returns, so that its twin must fit any type.
    diverges: bool,
}

impl Twin {
    fn new(tokens: TokenStream, source: Source) -> Self {
        Self { tokens, source, constant: false, diverges: false }
    }

    fn constant(original: &impl ToTokens) -> Self {
        Self { constant: true, ..Self::effect(original.to_token_stream()) }
    }

    /// The twin of an expression that is run only for its effect.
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
    /// The register that holds the construct's value. Jumps name the construct by it.
    register: Register,
    demand: Demand,
    /// Whether some jump leaves the construct.
    has_exit: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum TargetKind {
    #[default]
    Function,
    Block,
    /// The register names one iteration of the loop, which `continue` leaves.
    Loop(Register),
}

impl Target {
    fn new(kind: TargetKind, label: &Option<Label>, register: Register, demand: Demand) -> Self {
        Self {
            kind,
            label: label.as_ref().map(|label| label.name.clone()),
            register,
            demand,
            has_exit: false,
        }
    }
}

#[derive(Default)]
struct Translator {
    variables: Vec<Variable>,
    /// How many registers are in use. Register zero is the function's result.
    registers: u32,
    /// Every register that has been assigned to, in order and with repeats.
    assigned: Vec<Register>,
    /// The calls in the current statement, in the order in which they run.
    calls: Vec<TokenStream>,
    /// Statements that compile only if those calls are of device functions.
    call_checks: Vec<TokenStream>,
    /// The marker of each method that the body calls.
    methods: BTreeSet<String>,
    returns: Target,
    targets: Vec<Target>,
    /// How many *regions* enclose the current expression. A region is a labeled block around an arm or a loop's body.
    /// After recording a jump, the twin breaks out of the innermost region, which skips the dead code.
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
                bindings.extend(quote!(::iris::__private::require_comptime(#index, #name);));
            }
            if let syn::Pat::Ident(syn::PatIdent { ident, .. }) = &pattern {
                bindings.extend(quote!(::iris::__private::expect_type(&#source, &#ident);));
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
        if !self.returns.has_exit {
            return Ok(quote!({ __frame.returns(&#source); #tokens }));
        }
        let outcome = self.returns.register.outcome();
        let new = quote_spanned!(output.span()=> ::iris::__private::Outcome::<#output>::new);
        Ok(quote!({
            let #outcome = #new(0);
            ::iris::__private::open_scope(0, &[]);
            #region: { let __value = #tokens; #outcome.set(&#source, __value); }
            ::iris::__private::close_scope();
            __frame.returns(&::iris::__private::Source::Register(0));
            #outcome.dummy()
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

    /// Translates with `inside`. Also returns the statements that must precede the twin: they check and announce its
    /// calls.
    fn with_preamble<T>(&mut self, inside: impl FnOnce(&mut Self) -> Result<T>) -> Result<(TokenStream, T)> {
        let (outer_calls, outer_checks) = (self.calls.len(), self.call_checks.len());
        let result = inside(self)?;
        let (calls, checks) = (self.calls.split_off(outer_calls), self.call_checks.split_off(outer_checks));
        let announcement = (!calls.is_empty()).then(|| quote!(::iris::__private::announce(&[#(#calls),*]);));
        Ok((quote!(#(#checks)* #announcement), result))
    }

    /// Translates a construct with `inside`. Also returns the registers of the outer variables that it assigns to.
    fn with_assigned<T>(&mut self, inside: impl FnOnce(&mut Self) -> Result<T>) -> Result<(TokenStream, T)> {
        let (first_inner, earlier) = (Register(self.registers), self.assigned.len());
        let result = inside(self)?;
        let outer = BTreeSet::from_iter(self.assigned[earlier..].iter().filter(|slot| **slot < first_inner));
        Ok((quote!(&[#(#outer),*]), result))
    }

    fn open_region(&mut self) -> Lifetime {
        self.regions += 1;
        self.region()
    }

    fn region(&self) -> Lifetime {
        Lifetime::new(&format!("'__region{}", self.regions), Span::call_site())
    }

    fn lookup(&self, name: &Ident) -> Option<&Variable> {
        let named = || self.variables.iter().rev().filter(|variable| variable.name == *name);
        named().find(|variable| spans::same_hygiene(&variable.name, name)).or_else(|| named().next())
    }
}

/// The error for a feature of Rust that kernels do not have.
fn unsupported(what: impl ToTokens, name: &str, advice: &str) -> Error {
    let advice = if advice.is_empty() { String::new() } else { format!("; {advice}") };
    Error::new_spanned(what, format!("a kernel cannot use {name}{advice}"))
}
