//! Gives generated code the user's spans. rustc merges an error in the twin with the same error in the plain body
//! only if their spans agree.

use proc_macro2::{Ident, Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote_spanned};

/// Where a piece of the user's code begins and ends. Stable Rust cannot join the two, but the parser does.
#[derive(Clone, Copy)]
pub struct SpanRange {
    pub first: Span,
    pub last: Span,
}

impl SpanRange {
    pub fn of(code: &impl ToTokens) -> Self {
        let mut tokens = code.to_token_stream().into_iter().map(|token| token.span());
        let first = tokens.next().unwrap_or_else(Span::call_site);
        Self { first, last: tokens.last().unwrap_or(first) }
    }

    /// Wraps `inner` in an expression with these spans. The wrapper hides the expected type from `inner`, so rustc
    /// reports a mismatch at the user's code and not inside generated code.
    pub fn cover(self, inner: TokenStream) -> TokenStream {
        self.first_of(quote_spanned!(self.first=> (#inner,)))
    }

    /// `tuple.0`, ending at the last span.
    pub fn first_of(self, mut tuple: TokenStream) -> TokenStream {
        tuple.extend(quote_spanned!(self.last=> .0));
        tuple
    }

    /// A variable to hold an operand in a 1-tuple, and an expression with these spans that reads the operand.
    pub fn operand(self, position: usize) -> (Ident, TokenStream) {
        let name = format_ident!("__operand{position}", span = self.first);
        let value = self.first_of(TokenTree::Ident(name.clone()).into());
        (name, value)
    }
}

/// Whether two names come from one `macro_rules!` expansion, and so can be one variable. Stable Rust
/// shows the expansion only in a span's debug text, such as `#3 bytes(10..11)`.
pub fn same_hygiene(left: &Ident, right: &Ident) -> bool {
    let context = |name: &Ident| format!("{:?}", name.span()).split(' ').next().map(str::to_owned);
    context(left) == context(right)
}
