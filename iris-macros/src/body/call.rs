//! Calls. The twin makes a call as written, with dummies. It first *announces* the call to the recorder, which tells
//! the callee in which registers the real arguments are.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{Expr, ExprCall, ExprMethodCall, ExprPath, PathArguments, Result};

use super::expression::{checked, parenthesized};
use super::source::Source;
use super::spans::SpanRange;
use super::{Translator, Twin, unsupported, vocabulary};

impl Translator {
    pub(super) fn call(&mut self, call: &mut ExprCall) -> Result<Twin> {
        let spans = SpanRange::of(call);
        let callee = self.callee(&call.func)?;
        let mut segments = callee.path.segments.iter().rev().map(|segment| &segment.ident);
        let (Some(name), owner) = (segments.next(), segments.next()) else { return Ok(Twin::constant(call)) };
        let of_number = owner.is_some_and(vocabulary::is_number_type);
        let is_associated =
            callee.qself.is_some() || of_number || owner.is_some_and(vocabulary::is_capitalized);
        let parentheses = call.paren_token;
        let written = |path: &ExprPath, arguments: Vec<&TokenStream>| {
            let arguments = parenthesized(parentheses, quote!(#(#arguments),*));
            quote!(#path #arguments)
        };
        if of_number && vocabulary::is_number_function(name) && !call.args.is_empty() {
            let operands = call.args.iter_mut().collect();
            return self
                .operation(&name.to_string(), spans, operands, |x| written(&callee, x.iter().collect()));
        }

        let arguments = self.operands(&mut call.args)?;
        let is_constant = arguments.iter().all(|argument| argument.constant);
        if is_constant && (vocabulary::is_capitalized(name) || vocabulary::is_comptime_only(name)) {
            return Ok(Twin::constant(call));
        }
        let tokens = arguments.iter().map(|argument| &argument.tokens).collect();
        if vocabulary::is_capitalized(name) {
            let fields =
                arguments.iter().enumerate().map(|(index, field)| (index.to_string(), field.source.clone()));
            // The pattern compiles only for a constructor, and not for a host function with a capitalized name.
            let value = written(&callee, tokens);
            let value = quote!(match #value { __built => { let _ = ::core::matches!(&__built, #callee(..)); __built } });
            return Ok(Twin::new(checked(spans, value), Source::record(fields)));
        }
        let mut path = callee.clone();
        if !is_associated {
            self.call_checks.push(device_function_check(&callee));
        } else if let Some(last) = path.path.segments.last_mut() {
            last.ident = vocabulary::associated_marker(name);
        }
        Ok(Twin::new(written(&path, tokens), self.announce(name, &arguments)))
    }

    fn callee(&self, function: &Expr) -> Result<ExprPath> {
        match function {
            Expr::Group(inner) => self.callee(&inner.expr),
            Expr::Path(path) if path.path.get_ident().is_none_or(|name| self.lookup(name).is_none()) => {
                Ok(path.clone())
            }
            other => {
                Err(unsupported(other, "a value as a function", "call an `#[iris_fn]` function by its name"))
            }
        }
    }

    pub(super) fn method_call(&mut self, call: &mut ExprMethodCall) -> Result<Twin> {
        let (spans, receiver_spans) = (SpanRange::of(call), SpanRange::of(&call.receiver));
        let ExprMethodCall { receiver, dot_token, method, turbofish, paren_token, args, .. } = call;
        let written = |receiver: &TokenStream, arguments: Vec<&TokenStream>| {
            let arguments = parenthesized(*paren_token, quote!(#(#arguments),*));
            quote!(#receiver #dot_token #method #turbofish #arguments)
        };
        let is_place = is_place(receiver);
        let is_self = matches!(&**receiver, Expr::Path(path) if path.path.is_ident("self"));
        let operands: Vec<_> = std::iter::once(&mut **receiver).chain(args).collect();
        if vocabulary::is_number_method(method) {
            return self.operation(&method.to_string(), spans, operands, |x| {
                written(&x[0], x[1..].iter().collect())
            });
        }
        let twins = self.operands(operands)?;
        if vocabulary::is_comptime_only(method) && twins.iter().all(|twin| twin.constant) {
            return Ok(Twin::constant(&TokenStream::new()));
        }

        let (variable, value) = receiver_spans.operand(0);
        let object = &twins[0].tokens;
        let receiver = if is_place { object } else { &value };
        let marker = vocabulary::method_marker(method)?;
        self.methods.insert(marker.to_string());
        // `self` may be a reference already. With a second `&`, the fallback of `method_markers` would always win.
        let probe = if is_self { quote!(#receiver.#marker()) } else { quote!((&#receiver).#marker()) };
        let made = written(receiver, twins[1..].iter().map(|twin| &twin.tokens).collect());
        let check = quote_spanned!(method.span()=> ::iris::__private::device_method(&__marker, &__result););
        let marker = format_ident!("__marker", span = method.span());
        let result = format_ident!("__result", span = method.span());
        let checked = quote!({ let #marker = #probe; let #result = #made; #check #result });
        let tokens = if is_place { checked } else { quote!(match (#object,) { #variable => #checked }) };
        Ok(Twin::new(spans.cover(tokens), self.announce(method, &twins)))
    }

    /// Adds a call to the current statement's announcement, and returns the source of its result.
    pub(super) fn announce(&mut self, name: &syn::Ident, arguments: &[Twin]) -> Source {
        let (result, sources) = (self.new_register(), arguments.iter().map(|argument| &argument.source));
        let (name, line) = (name.to_string(), quote_spanned!(name.span()=> ::core::line!()));
        self.calls.push(quote!(::iris::__private::Call { callee: #name, line: #line, arguments: &[#(#sources),*], result: #result }));
        Source::Register(result)
    }

    /// A fallback that marks every method in the body as a host method. A type's own marker takes precedence.
    pub(super) fn method_markers(&self) -> TokenStream {
        let markers = self.methods.iter().map(|name| format_ident!("{name}"));
        quote! {
            trait __HostMethods {
                #(fn #markers(&self) -> ::iris::__private::Host { ::iris::__private::Host })*
            }
            impl<T: ?::core::marker::Sized> __HostMethods for &T {}
        }
    }
}

/// Whether `expression` is a variable or a field of one, and so can be evaluated twice.
fn is_place(expression: &Expr) -> bool {
    match expression {
        Expr::Path(path) => path.path.get_ident().is_some_and(|name| !vocabulary::is_capitalized(name)),
        Expr::Field(field) => is_place(&field.base),
        _ => false,
    }
}

/// A statement that compiles only if `callee` is a device function. Importing a device function also imports its
/// marker type. Importing a host function does not, so `__Callee` remains `Host`, whose error explains the mistake.
fn device_function_check(callee: &ExprPath) -> TokenStream {
    let mut path = callee.path.clone();
    path.segments.iter_mut().for_each(|segment| segment.arguments = PathArguments::None);
    if path.get_ident().is_some_and(vocabulary::may_be_shadowed) {
        return TokenStream::new();
    }
    let span = path.segments.last().map_or(SpanRange::of(&path).last, |segment| segment.ident.span());
    let path = path.into_token_stream();
    quote_spanned! {span=>
        {
            use ::iris::__private::Host as __Callee;
            { use #path as __Callee; ::iris::__private::device_function::<__Callee>(); }
        }
    }
}
