//! Dispatches on the kind of an expression, and translates the kinds whose twin has the same syntax.

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::visit::Visit;
use syn::{Expr, ExprIndex, ExprRange, ExprStruct, ExprTuple, Result};

use super::assignment::assigns;
use super::loops::guard_spin;
use super::source::{Source, member_name};
use super::spans::SpanRange;
use super::{Demand, Translator, Twin, unsupported};

const COMPTIME_ADVICE: &str = "`comptime!(…)` runs any Rust on comptime values";

impl Translator {
    pub(super) fn expression(&mut self, expression: &mut Expr) -> Result<Twin> {
        self.expression_for(expression, Demand::Value)
    }

    /// Returns the twin of `expression`, and edits `expression` into its plain form.
    pub(super) fn expression_for(&mut self, expression: &mut Expr, demand: Demand) -> Result<Twin> {
        let twin = self.by_kind(expression, demand)?;
        Ok(if twin.constant { Twin::constant(expression) } else { twin })
    }

    fn by_kind(&mut self, expression: &mut Expr, demand: Demand) -> Result<Twin> {
        match expression {
            Expr::Lit(_) | Expr::Const(_) | Expr::Infer(_) => Ok(Twin::constant(expression)),
            Expr::Path(path) => {
                let variable = path.path.get_ident().and_then(|name| self.lookup(name));
                Ok(match variable.and_then(|variable| variable.register) {
                    Some(register) => Twin::new(path.to_token_stream(), Source::Register(register)),
                    None => Twin::constant(path),
                })
            }
            Expr::Group(group) => {
                let inner = self.expression_for(&mut group.expr, demand)?;
                Ok(Twin { tokens: delimited(Delimiter::None, group.group_token.span, inner.tokens), ..inner })
            }
            Expr::Paren(group) => {
                let inner = self.expression_for(&mut group.expr, demand)?;
                Ok(Twin { tokens: parenthesized(group.paren_token, inner.tokens), ..inner })
            }
            Expr::Field(field) => {
                let record = self.expression(&mut field.base)?;
                let (tokens, dot, member) = (&record.tokens, field.dot_token, &field.member);
                let source = record.source.field(member_name(member));
                Ok(Twin { tokens: quote!(#tokens #dot #member), source, ..record })
            }
            Expr::Tuple(tuple) => self.tuple(tuple),
            Expr::Struct(literal) => self.structure(literal),
            Expr::Range(range) => self.range(range),
            Expr::Index(_) => self.index(expression),

            Expr::Unary(_) | Expr::Cast(_) | Expr::Binary(_) => self.operator(expression),
            Expr::Assign(_) => self.assignment(expression),
            Expr::Call(call) => self.call(call),
            Expr::MethodCall(call) => self.method_call(call),
            Expr::Macro(_) => self.macro_call(expression, demand),

            Expr::Block(block) if block.label.is_none() => self.block(&mut block.block, demand),
            Expr::Block(block) => self.labeled_block(block, demand),
            Expr::If(branch) => self.branch(branch, demand),
            Expr::Match(choice) => self.comptime_match(choice, demand),
            Expr::Loop(repeat) => self.endless_loop(repeat, demand).inspect(|_| guard_spin(expression)),
            Expr::While(repeat) => self.while_loop(repeat).inspect(|_| guard_spin(expression)),
            Expr::ForLoop(repeat) => self.for_loop(repeat),
            Expr::Break(_) | Expr::Continue(_) | Expr::Return(_) => self.jump(expression),

            Expr::Array(_) | Expr::Repeat(_) => self.comptime_only(expression, "an array of run-time values"),
            Expr::Reference(_) => self.comptime_only(expression, "a reference to a run-time value"),
            Expr::Closure(_) => Err(unsupported(expression, "a closure", "write an `#[iris_fn]` function")),
            Expr::Let(_) => Err(unsupported(expression, "`let` here", "use `match` on a comptime value")),
            Expr::Unsafe(block) => Err(unsupported(block.unsafe_token, "`unsafe`", "")),
            Expr::Try(attempt) => Err(unsupported(attempt.question_token, "`?`", "")),
            _ => Err(unsupported(expression, "this kind of expression", "")),
        }
    }

    /// Translates expressions that are evaluated in the given order.
    pub(super) fn operands<'e>(
        &mut self,
        operands: impl IntoIterator<Item = &'e mut Expr>,
    ) -> Result<Vec<Twin>> {
        let operands: Vec<_> = operands.into_iter().collect();
        let last_assignment = operands.iter().rposition(|operand| assigns(operand)).unwrap_or(0);
        let mut twins = Vec::new();
        for (position, operand) in operands.into_iter().enumerate() {
            let mut twin = self.expression(operand)?;
            // Sources are read lazily. If a later operand assigns to a variable, this one needs a register of its own.
            if position < last_assignment && !twin.constant {
                let (held, tokens, source) = (self.new_register(), &twin.tokens, &twin.source);
                let holding = quote!((#tokens, ::iris::__private::bind(#held, "", &#source)));
                twin = Twin::new(SpanRange::of(operand).first_of(holding), Source::Register(held));
            }
            twins.push(twin);
        }
        Ok(twins)
    }

    fn tuple(&mut self, tuple: &mut ExprTuple) -> Result<Twin> {
        let fields = self.operands(&mut tuple.elems)?;
        let tokens = fields.iter().map(|field| &field.tokens);
        let tokens = parenthesized(tuple.paren_token, quote!(#(#tokens,)*));
        Ok(record(tokens, (0..).map(|position: usize| position.to_string()), fields))
    }

    fn structure(&mut self, literal: &mut ExprStruct) -> Result<Twin> {
        let members: Vec<_> = literal.fields.iter().map(|field| field.member.clone()).collect();
        let given = literal.fields.iter_mut().map(|field| &mut field.expr);
        let mut fields = self.operands(given.chain(literal.rest.as_deref_mut()))?;
        let rest = literal.rest.as_ref().and_then(|_| fields.pop());
        let (values, rest_tokens) =
            (fields.iter().map(|field| &field.tokens), rest.as_ref().map(|rest| &rest.tokens));
        let (path, dots) = (&literal.path, literal.dot2_token);
        let inside = quote!(#(#members: #values,)* #dots #rest_tokens);
        let braces = delimited(Delimiter::Brace, literal.brace_token.span.join(), inside);
        let mut twin = record(
            checked(SpanRange::of(path), quote!(#path #braces)),
            members.iter().map(member_name),
            fields,
        );
        if let (Source::Record(_, others), Some(rest)) = (&mut twin.source, rest) {
            **others = rest.source;
            twin.constant &= rest.constant;
        }
        let (register, Twin { tokens, source, .. }) = (self.new_register(), &twin);
        let tokens =
            SpanRange::of(path).cover(quote!(::iris::__private::construct(#register, &#source, #tokens)));
        Ok(Twin { tokens, source: Source::Register(register), ..twin })
    }

    fn range(&mut self, range: &mut ExprRange) -> Result<Twin> {
        let ExprRange { start: Some(start), end: Some(end), limits, .. } = range else {
            return Err(unsupported(range, "a range without both ends", ""));
        };
        let ends = self.operands([&mut **start, &mut **end])?;
        let (start, end) = (&ends[0].tokens, &ends[1].tokens);
        Ok(record(quote!(#start #limits #end), ["start", "end"].map(String::from), ends))
    }

    /// Translates `view[i]` as a load. With only comptime values, as in `TABLE[2]`, it stays Rust's own indexing.
    fn index(&mut self, expression: &mut Expr) -> Result<Twin> {
        let Expr::Index(indexing) = expression else { return self.expression(expression) };
        if self.runtime_variable_in(indexing).is_none() {
            return Ok(Twin::constant(indexing));
        }
        *expression = element_call("read_element", indexing, None);
        self.expression(expression)
    }

    fn comptime_only(&mut self, expression: &Expr, name: &str) -> Result<Twin> {
        let mut parts = Parts(Vec::new());
        syn::visit::visit_expr(&mut parts, expression);
        for part in parts.0 {
            if !self.expression(&mut part.clone())?.constant {
                return Err(unsupported(expression, name, COMPTIME_ADVICE));
            }
        }
        Ok(Twin::constant(expression))
    }

    /// The first mention of a run-time variable in `code`.
    pub(super) fn runtime_variable_in(&self, code: &impl ToTokens) -> Option<syn::Ident> {
        let mut after_dot = false;
        code.to_token_stream().into_iter().find_map(|token| {
            let is_member = after_dot;
            // The second dot of `..` does not introduce a member.
            after_dot = matches!(&token, TokenTree::Punct(dot) if dot.as_char() == '.') && !after_dot;
            match token {
                TokenTree::Group(group) => self.runtime_variable_in(&group.stream()),
                TokenTree::Ident(name) if !is_member => {
                    self.lookup(&name).and_then(|variable| variable.register).map(|_| name)
                }
                _ => None,
            }
        })
    }
}

/// The expressions directly inside another.
struct Parts<'e>(Vec<&'e Expr>);

impl<'e> Visit<'e> for Parts<'e> {
    fn visit_expr(&mut self, part: &'e Expr) {
        self.0.push(part);
    }
}

/// Rewrites `base[index]` as a call of `function`, with the same spans.
pub(super) fn element_call(function: &str, indexing: &ExprIndex, value: Option<&Expr>) -> Expr {
    let (SpanRange { first, last }, base, index) = (SpanRange::of(indexing), &indexing.expr, &indexing.index);
    let function = syn::Ident::new(function, first);
    let path = quote::quote_spanned!(first=> ::iris::__private::#function);
    let value = value.into_iter();
    let arguments = delimited(Delimiter::Parenthesis, last, quote!(#(#value,)* #base, #index));
    syn::parse_quote!(#path #arguments)
}

/// Wraps a new struct in a check that it has no `Drop` or `Deref`, which Rust would call implicitly.
pub(super) fn checked(spans: SpanRange, value: TokenStream) -> TokenStream {
    spans.cover(quote::quote_spanned!(spans.first=> {
        #[allow(unused_imports)]
        use ::iris::__private::WithoutDeref as _;
        ::iris::__private::StructCheck(#value).checked()
    }))
}

fn record(tokens: TokenStream, names: impl IntoIterator<Item = String>, fields: Vec<Twin>) -> Twin {
    let constant = fields.iter().all(|field| field.constant);
    let source = Source::record(names.into_iter().zip(fields.into_iter().map(|field| field.source)));
    Twin { constant, ..Twin::new(tokens, source) }
}

pub(super) fn parenthesized(like: syn::token::Paren, inside: TokenStream) -> TokenStream {
    delimited(Delimiter::Parenthesis, like.span.join(), inside)
}

pub(super) fn delimited(delimiter: Delimiter, span: proc_macro2::Span, inside: TokenStream) -> TokenStream {
    let mut group = Group::new(delimiter, inside);
    group.set_span(span);
    group.into_token_stream()
}
