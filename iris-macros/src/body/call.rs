//! Calls. The twin makes them as written; the callee takes its arguments' sources from an announcement.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{Expr, ExprCall, ExprMethodCall, ExprPath, PathArguments, Result};

use super::expression::{checked, parenthesized};
use super::source::Source;
use super::spans::Extent;
use super::{Translator, Twin, unsupported, vocabulary};

impl Translator {
    pub(super) fn call(&mut self, call: &mut ExprCall) -> Result<Twin> {
        let extent = Extent::of(call);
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
                .operation(&name.to_string(), extent, operands, |x| written(&callee, x.iter().collect()));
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
            // Only a constructor is also a pattern, so a host function cannot pass for one by its name.
            let value = written(&callee, tokens);
            let value = quote!(match #value { __built => { let _ = ::core::matches!(&__built, #callee(..)); __built } });
            return Ok(Twin::new(checked(extent, value), Source::record(fields)));
        }
        let mut path = callee.clone();
        if !is_associated {
            self.proofs.push(proof_of_device_function(&callee));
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
        let (extent, receiver_extent) = (Extent::of(call), Extent::of(&call.receiver));
        let ExprMethodCall { receiver, dot_token, method, turbofish, paren_token, args, .. } = call;
        let written = |receiver: &TokenStream, arguments: Vec<&TokenStream>| {
            let arguments = parenthesized(*paren_token, quote!(#(#arguments),*));
            quote!(#receiver #dot_token #method #turbofish #arguments)
        };
        let is_place = is_place(receiver);
        let is_self = matches!(&**receiver, Expr::Path(path) if path.path.is_ident("self"));
        let operands: Vec<_> = std::iter::once(&mut **receiver).chain(args).collect();
        if vocabulary::is_number_method(method) {
            return self.operation(&method.to_string(), extent, operands, |x| {
                written(&x[0], x[1..].iter().collect())
            });
        }
        let twins = self.operands(operands)?;
        if vocabulary::is_comptime_only(method) && twins.iter().all(|twin| twin.constant) {
            return Ok(Twin::constant(&TokenStream::new()));
        }

        let (variable, value) = receiver_extent.operand(0);
        let object = &twins[0].tokens;
        let receiver = if is_place { object } else { &value };
        let marker = vocabulary::method_marker(method)?;
        self.methods.insert(marker.to_string());
        // `self` may be a reference already, and the fallback would match a second one first.
        let probe = if is_self { quote!(#receiver.#marker()) } else { quote!((&#receiver).#marker()) };
        let made = written(receiver, twins[1..].iter().map(|twin| &twin.tokens).collect());
        let proof = quote_spanned!(method.span()=> ::iris::stage::device_method(&__marker, &__result););
        let marker = format_ident!("__marker", span = method.span());
        let result = format_ident!("__result", span = method.span());
        let proven = quote!({ let #marker = #probe; let #result = #made; #proof #result });
        let tokens = if is_place { proven } else { quote!(match (#object,) { #variable => #proven }) };
        Ok(Twin::new(extent.cover(tokens), self.announce(method, &twins)))
    }

    /// Tells the callee where its arguments are, and gives the source of its result.
    pub(super) fn announce(&mut self, name: &syn::Ident, arguments: &[Twin]) -> Source {
        let (result, sources) = (self.new_register(), arguments.iter().map(|argument| &argument.source));
        let (name, line) = (name.to_string(), quote_spanned!(name.span()=> ::core::line!()));
        self.calls.push(quote!(::iris::stage::Call { callee: #name, line: #line, arguments: &[#(#sources),*], result: #result }));
        Source::Register(result)
    }

    /// Makes every method that the body calls count as the host's, unless its type has a marker of its own.
    pub(super) fn method_markers(&self) -> TokenStream {
        let markers = self.methods.iter().map(|name| format_ident!("{name}"));
        quote! {
            trait __HostMethods {
                #(fn #markers(&self) -> ::iris::stage::Host { ::iris::stage::Host })*
            }
            impl<T: ?::core::marker::Sized> __HostMethods for &T {}
        }
    }
}

/// Whether naming `expression` twice is the same as naming it once.
fn is_place(expression: &Expr) -> bool {
    match expression {
        Expr::Path(path) => path.path.get_ident().is_some_and(|name| !vocabulary::is_capitalized(name)),
        Expr::Field(field) => is_place(&field.base),
        _ => false,
    }
}

/// A device function comes with a type of the same name. Importing a host function brings no type, so the outer
/// one shows through, and the error is about that.
fn proof_of_device_function(callee: &ExprPath) -> TokenStream {
    let mut path = callee.path.clone();
    path.segments.iter_mut().for_each(|segment| segment.arguments = PathArguments::None);
    if path.get_ident().is_some_and(vocabulary::may_be_shadowed) {
        return TokenStream::new();
    }
    let span = path.segments.last().map_or(Extent::of(&path).last, |segment| segment.ident.span());
    let path = path.into_token_stream();
    quote_spanned! {span=>
        {
            use ::iris::stage::Host as __Callee;
            { use #path as __Callee; ::iris::stage::device_function::<__Callee>(); }
        }
    }
}
