//! `trace!`, `debug!`, `info!`, `warn!` and `error!` in kernels.
//!
//! The format string goes to rustc untouched, in a closure that the host calls with the values that the device
//! recorded. So all of Rust's syntax works, and its mistakes are rustc's errors.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::spanned::Spanned;
use syn::{Expr, LitStr, Macro, Result, Token};

use super::{Translator, Twin};

struct Line {
    format: LitStr,
    /// Each argument, with its name if it has one. Variables that the format string captures come last.
    arguments: Vec<(Option<Ident>, Expr)>,
}

impl Translator {
    /// Returns the twin of a log line and its plain form. Neither evaluates an argument if the level is off.
    pub(super) fn log_line(&mut self, name: &Ident, call: &Macro) -> Result<(Twin, Expr)> {
        let Line { format, mut arguments } = call.parse_body()?;
        let span = name.span();
        let level = format_ident!("{}", name.to_string().to_uppercase());
        let level = quote!(::iris::log::Level::#level);
        let (preamble, twins) =
            self.with_preamble(|this| this.operands(arguments.iter_mut().map(|(_, value)| value)))?;

        let (mut plain, mut staged, mut comptime) = (Vec::new(), Vec::new(), Vec::new());
        let (mut values, mut pattern, mut sources) = (Vec::new(), Vec::new(), Vec::new());
        for (index, ((name, value), twin)) in arguments.iter().zip(&twins).enumerate() {
            let (key, tokens) = (name.as_ref().map(|name| quote!(#name =)), &twin.tokens);
            let variable = format_ident!("__logged{index}", span = value.span());
            staged.push(quote!(#key #variable));
            if twin.constant {
                plain.push(quote!(#key #value));
                comptime.push(quote!(let #variable = (#tokens).to_owned();));
            } else {
                plain.push(quote_spanned!(value.span()=> #key ::iris::__private::Loggable::show(&(#value))));
                values.push(tokens.clone());
                pattern.push(variable.into_token_stream());
                sources.push(&twin.source);
            }
        }
        let [values, pattern] = [values, pattern].map(nested_pairs);
        let out = Ident::new("out", Span::mixed_site());
        let record = quote_spanned! {span=>
            ::iris::__private::record_line(#level, #format, &[#(#sources),*], &#values, move |#out, #pattern| {
                #out.write_fmt(::core::format_args!(#format, #(#staged),*))
            });
        };
        let write = quote_spanned!(span=> ::iris::__private::write_line(#level, ::core::format_args!(#format, #(#plain),*)););
        let twin = quote!(if ::iris::__private::logs(#level) { #preamble #(#comptime)* #record });
        Ok((Twin::effect(twin), Expr::Verbatim(quote!(if ::iris::__private::logs(#level) { #write }))))
    }
}

/// `(a, (b, ()))`. Unlike a flat tuple, it implements `Loggable` for any number of items.
fn nested_pairs(items: Vec<TokenStream>) -> TokenStream {
    items.into_iter().rfold(quote!(()), |rest, item| quote!((#item, #rest)))
}

impl Parse for Line {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let format: LitStr =
            input.parse().map_err(|error| syn::Error::new(error.span(), "expected a format string"))?;
        let mut arguments: Vec<(Option<Ident>, Expr)> = Vec::new();
        while !input.is_empty() {
            input.parse::<Token![,]>()?;
            if input.peek(Ident::peek_any) && input.peek2(Token![=]) && !input.peek2(Token![==]) {
                let name = Ident::parse_any(input)?;
                input.parse::<Token![=]>()?;
                arguments.push((Some(name), input.parse()?));
            } else if !input.is_empty() {
                arguments.push((None, input.parse()?));
            }
        }
        for name in names_in(&format.value()) {
            let is_given =
                arguments.iter().any(|(given, _)| given.as_ref().is_some_and(|given| given.unraw() == name));
            let variable = syn::parse_str::<Ident>(name).or_else(|_| syn::parse_str(&format!("r#{name}")));
            if let (false, Ok(mut variable)) = (is_given, variable) {
                variable.set_span(format.span());
                arguments.push((Some(variable.clone()), syn::parse_quote!(#variable)));
            }
        }
        Ok(Self { format, arguments })
    }
}

/// The names that a format string mentions: `{name}`, and `name$` as a width or a precision.
fn names_in(format: &str) -> Vec<&str> {
    let is_part = |c: char| c.is_alphanumeric() || c == '_';
    let (mut names, mut rest) = (Vec::new(), format);
    while let Some((_, after)) = rest.split_once('{') {
        if let Some(after) = after.strip_prefix('{') {
            rest = after;
            continue;
        }
        let (name, mut options) = after.split_at(after.find([':', '}']).unwrap_or(after.len()));
        names.push(name.trim_end());
        // Any character can be the fill, a brace included.
        if let Some((at, '<' | '^' | '>')) =
            options.char_indices().nth(2).filter(|_| options.starts_with(':'))
        {
            options = &options[at..];
        }
        (options, rest) = options.split_once('}').unwrap_or((options, ""));
        let counts = options.rsplit('$').skip(1).filter_map(|before| before.rsplit(|c| !is_part(c)).next());
        names.extend(counts.map(|count| count.trim_start_matches('0')));
    }
    names.retain(|name| name.starts_with(|c: char| is_part(c) && !c.is_ascii_digit()));
    names
}

#[cfg(test)]
mod tests {
    #[test]
    fn finds_the_names_that_rust_captures() {
        for (format, names) in [
            ("{} {0} {a} {{b}} {{{c}}} {größe:?}", &["a", "c", "größe"][..]),
            ("{x:>w$.p$} {:0n$} {:1$} {:.*}", &["x", "p", "w", "n"]),
            ("{a:}<5} {b:{^w$} {c:$>3} {d }>", &["a", "b", "w", "c", "d"]),
            ("{unclosed", &["unclosed"]),
        ] {
            assert_eq!(super::names_in(format), names, "{format}");
        }
    }
}
