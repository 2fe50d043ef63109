//! The macros that a kernel can use.

use quote::{ToTokens, quote, quote_spanned};
use syn::punctuated::Punctuated;
use syn::{Block, Error, Expr, Lit, Macro, Result, Token, parse_quote_spanned};

use super::{Demand, Translator, Twin, unsupported};

impl Translator {
    pub(super) fn macro_call(&mut self, expression: &mut Expr, demand: Demand) -> Result<Twin> {
        let Expr::Macro(syn::ExprMacro { mac: call, .. }) = expression else {
            return self.expression(expression);
        };
        let Some(name) = call.path.segments.last().map(|segment| segment.ident.clone()) else {
            return Ok(Twin::constant(call));
        };
        let span = name.span();
        let text = name.to_string();
        match &*text {
            "comptime" | "matches" => {
                if let Some(variable) = self.runtime_variable_in(&call.tokens) {
                    let message =
                        format!("`{name}!` takes only comptime values, and `{variable}` is not one");
                    return Err(Error::new(variable.span(), message));
                }
                if text == "comptime" {
                    let (code, statements) = (&call.tokens, call.parse_body_with(Block::parse_within));
                    // In a block, an expression such as `if a { b } else { c } / d` would end at its last brace.
                    let body = match (call.parse_body::<Expr>(), statements) {
                        (Ok(_), statements) if statements.as_ref().map_or(true, |it| it.len() > 1) => {
                            code.clone()
                        }
                        (_, statements) => statements.map(|_| quote_spanned!(span=> { #code }))?,
                    };
                    *expression = Expr::Verbatim(quote_spanned!(span=> ::iris::__private::on_host(|| #body)));
                }
                Ok(Twin::constant(expression))
            }
            "cfg" | "column" | "concat" | "env" | "file" | "line" | "stringify" => Ok(Twin::constant(call)),
            "trace" | "debug" | "info" | "warn" | "error" => {
                let (twin, plain) = self.log_line(&name, call)?;
                *expression = plain;
                Ok(twin)
            }
            "panic" | "unreachable" => {
                let message = message(arguments(call)?.first(), || format!("`{name}!` was reached"))?;
                let leave = self.leave_region();
                *expression = parse_quote_spanned!(span=> ::iris::__private::fail(#message));
                let record = quote_spanned!(span=> ::iris::__private::record_failure(#message););
                Ok(Twin::effect(quote!({ #record #leave })).diverging(true))
            }
            "assert" | "assert_eq" | "assert_ne" | "debug_assert" | "debug_assert_eq" | "debug_assert_ne" => {
                let check = assertion(call, &text)?;
                *expression = if text.starts_with("debug") {
                    parse_quote_spanned!(span=> if cfg!(debug_assertions) { #check; })
                } else {
                    check
                };
                self.expression_for(expression, demand)
            }
            _ => Err(unsupported(
                &call.path,
                &format!("`{name}!`"),
                "it has `assert!`, `panic!`, `comptime!` and Iris's log macros",
            )),
        }
    }
}

fn arguments(call: &Macro) -> Result<Vec<Expr>> {
    Ok(call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated)?.into_iter().collect())
}

fn assertion(call: &Macro, name: &str) -> Result<Expr> {
    let (arguments, span) = (arguments(call)?, call.path.segments[0].ident.span());
    let (test, custom) = match (name.rsplit('_').next(), &arguments[..]) {
        (Some("assert"), [test, custom @ ..]) => (test.to_token_stream(), custom),
        (Some("eq"), [left, right, custom @ ..]) => (quote_spanned!(span=> (#left) == (#right)), custom),
        (Some("ne"), [left, right, custom @ ..]) => (quote_spanned!(span=> (#left) != (#right)), custom),
        _ => return Err(Error::new_spanned(call, format!("`{name}!` lacks an argument"))),
    };
    let written = call.delimiter.span().join().source_text().unwrap_or_else(|| format!("({})", call.tokens));
    let message = message(custom.first(), || format!("`{name}!{written}` failed"))?;
    Ok(parse_quote_spanned!(span=> ::iris::__private::assert(#test, #message)))
}

/// The message of an assertion or a panic. It must be plain text, because a fault has no room for values.
fn message(custom: Option<&Expr>, default: impl FnOnce() -> String) -> Result<String> {
    let Some(custom) = custom else { return Ok(default()) };
    if let Expr::Lit(syn::ExprLit { lit: Lit::Str(text), .. }) = custom {
        let text = text.value();
        if !text.replace("{{", "").contains('{') {
            return Ok(text.replace("{{", "{").replace("}}", "}"));
        }
    }
    Err(unsupported(custom, "values in this message", "give plain text, and show values with `warn!`"))
}
