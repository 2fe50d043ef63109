//! `#[entry]`: gives a host function a log line and a range on the timeline, by opening a hook for its duration.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{Error, Expr, Ident, ItemFn, LitStr, Result, Token, parse_quote};

use crate::function::parameter_name;

/// After an error the function is emitted unchanged, so that its callers give no further errors.
pub fn expand(args: TokenStream, item: TokenStream) -> TokenStream {
    instrument(args, item.clone()).unwrap_or_else(|error| {
        let error = error.into_compile_error();
        quote!(#error #item)
    })
}

#[derive(Default)]
struct Options {
    module: Option<Ident>,
    level: Option<Ident>,
    name: Option<LitStr>,
    source: Option<Expr>,
    skip: Vec<Ident>,
    fields: Vec<(Ident, Expr)>,
}

fn instrument(args: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let options = parse_options(args)?;
    let mut function: ItemFn = syn::parse2(item)?;
    if let Some(keyword) = function.sig.asyncness {
        return Err(Error::new(
            keyword.span,
            "an entry point cannot be async: its range belongs to one thread",
        ));
    }
    let mut parameters = function.sig.inputs.iter().filter_map(parameter_name);
    let source = match options.source {
        Some(source) => source.into_token_stream(),
        None => parameters.next().map(Ident::into_token_stream).ok_or_else(|| {
            Error::new(function.sig.ident.span(), "take a context or a stream first, or give `source = …`")
        })?,
    };
    let parameters: Vec<Ident> = parameters.filter(|name| name != "self").collect();
    if let Some(unknown) = options.skip.iter().find(|name| !parameters.contains(name)) {
        return Err(Error::new(unknown.span(), format!("`{unknown}` is not a logged parameter")));
    }
    let logged = parameters.into_iter().filter(|name| !options.skip.contains(name));
    let arguments = logged.map(|name| (name.clone(), parse_quote!(#name))).chain(options.fields);
    let arguments = arguments.map(|(name, value)| {
        let name = name.unraw().to_string();
        quote!(#name => #value)
    });

    let module = options.module.unwrap_or_else(|| parse_quote!(App));
    let level = options.level.unwrap_or_else(|| parse_quote!(DEBUG));
    let name = options.name.map_or_else(|| function.sig.ident.unraw().to_string(), |name| name.value());
    let guard = Ident::new("_hook", Span::mixed_site());
    let hook = parse_quote! {
        let #guard = ::iris::__private::hook!(entry #module, #level, #source, #name, #(#arguments),*);
    };
    // The timeline names the line of the call.
    if !function.attrs.iter().any(|attribute| attribute.path().is_ident("track_caller")) {
        function.attrs.push(parse_quote!(#[track_caller]));
    }
    function.block.stmts.insert(0, hook);
    Ok(function.into_token_stream())
}

fn parse_options(args: TokenStream) -> Result<Options> {
    let mut options = Options::default();
    let parser = syn::meta::parser(|meta| {
        match meta.path.get_ident().map(Ident::to_string).as_deref() {
            Some("module") => options.module = Some(meta.value()?.parse()?),
            Some("level") => options.level = Some(level(&meta.value()?.parse()?)?),
            Some("name") => options.name = Some(meta.value()?.parse()?),
            Some("source") => options.source = Some(meta.value()?.parse()?),
            Some("skip") => {
                let names;
                syn::parenthesized!(names in meta.input);
                options.skip.extend(Punctuated::<Ident, Token![,]>::parse_terminated(&names)?);
            }
            Some("fields") => meta.parse_nested_meta(|field| {
                options.fields.push((field.path.require_ident()?.clone(), field.value()?.parse()?));
                Ok(())
            })?,
            _ => return Err(meta.error("expected `module`, `level`, `name`, `source`, `skip` or `fields`")),
        }
        Ok(())
    });
    parser.parse2(args)?;
    Ok(options)
}

/// The constant of `Level` that `"debug"` and the like stand for.
pub fn level(name: &LitStr) -> Result<Ident> {
    match &*name.value().to_ascii_uppercase() {
        level @ ("TRACE" | "DEBUG" | "INFO" | "WARN" | "ERROR") => Ok(Ident::new(level, name.span())),
        _ => Err(Error::new(name.span(), r#"expected "trace", "debug", "info", "warn" or "error""#)),
    }
}
