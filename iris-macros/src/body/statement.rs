//! Blocks, statements and the patterns of `let`.

use proc_macro2::{Delimiter, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::{Attribute, Block, Expr, ExprMacro, Local, Pat, Result, Stmt};

use super::expression::delimited;
use super::source::{Source, member_name};
use super::{Demand, Translator, Twin, Variable, VariableKind, unsupported};

impl Translator {
    pub(super) fn block(&mut self, block: &mut Block, demand: Demand) -> Result<Twin> {
        self.block_then(block, demand, |_| TokenStream::new())
    }

    /// As [`Self::block`]. `first` takes the source of the block's value, and returns statements to start it with.
    pub(super) fn block_then(
        &mut self,
        block: &mut Block,
        demand: Demand,
        first: impl FnOnce(&Source) -> TokenStream,
    ) -> Result<Twin> {
        self.scoped(|this| {
            let mut whole = Twin { constant: true, ..Twin::effect(TokenStream::new()) };
            let (count, first_variable, mut declared) = (block.stmts.len(), this.variables.len(), Vec::new());
            for (index, statement) in block.stmts.iter_mut().enumerate() {
                let demand = if index + 1 == count { demand } else { Demand::Effect };
                this.note_first_value(statement, first_variable);
                let (earlier, twin) = (this.variables.len(), this.statement(statement, demand)?);
                declared.push(earlier..this.variables.len());
                whole.tokens.extend(twin.tokens);
                whole.source = twin.source;
                whole.constant &= twin.constant;
                whole.diverges |= twin.diverges;
            }
            for (index, variables) in declared.into_iter().enumerate().rev() {
                block.stmts.splice(index + 1..index + 1, this.trackers(variables));
            }
            let mut statements = first(&whole.source);
            statements.extend(whole.tokens);
            Ok(Twin {
                tokens: delimited(Delimiter::Brace, block.brace_token.span.join(), statements),
                ..whole
            })
        })
    }

    fn statement(&mut self, statement: &mut Stmt, demand: Demand) -> Result<Twin> {
        match statement {
            Stmt::Item(item) => Ok(Twin::constant(item)),
            Stmt::Local(local) => self.local(local),
            Stmt::Macro(call) => {
                let expression = Expr::Macro(ExprMacro { attrs: call.attrs.clone(), mac: call.mac.clone() });
                *statement = Stmt::Expr(expression, call.semi_token);
                self.statement(statement, demand)
            }
            Stmt::Expr(expression, semicolon) => {
                refuse_cfg(&syn::parse::Parser::parse2(leading_attributes, expression.to_token_stream())?)?;
                let demand = if semicolon.is_some() { Demand::Effect } else { demand };
                let (preamble, twin) = self.with_preamble(|this| this.expression_for(expression, demand))?;
                let tokens = &twin.tokens;
                if demand == Demand::Value {
                    return Ok(Twin { tokens: quote!(#preamble #tokens), ..twin });
                }
                let semicolon = semicolon.unwrap_or_default();
                Ok(Twin { tokens: quote!(#preamble #tokens #semicolon), source: Source::Known, ..twin })
            }
        }
    }

    fn local(&mut self, local: &mut Local) -> Result<Twin> {
        refuse_cfg(&local.attrs)?;
        let Local { let_token, pat, init, semi_token, .. } = local;
        let Some(init) = init else { return self.deferred(pat) };
        if let Some((keyword, _)) = &init.diverge {
            return Err(unsupported(keyword, "`let … else`", "use `match` on a comptime value, or `if`"));
        }
        let (preamble, value) = self.with_preamble(|this| this.expression(&mut init.expr))?;
        let bindings = self.bind(pat, &value.source, value.constant)?;
        let (equals, tokens) = (init.eq_token, value.tokens);
        let twin = Twin::effect(quote!(#preamble #let_token #pat #equals #tokens #semi_token #bindings));
        Ok(Twin { constant: value.constant && bindings.is_empty(), diverges: value.diverges, ..twin })
    }

    /// Translates `let x;`. The twin runs both arms of an `if`, so there `x` is mutable and starts as a dummy.
    fn deferred(&mut self, pattern: &Pat) -> Result<Twin> {
        let (inner, annotation) = match pattern {
            Pat::Type(typed) => (&*typed.pat, Some(&typed.ty)),
            plain => (plain, None),
        };
        let Pat::Ident(syn::PatIdent { ident, mutability, .. }) = inner else {
            return Err(unsupported(pattern, "a pattern with no value", "declare each variable by itself"));
        };
        let register = self.new_register();
        let kind = mutability.map_or(VariableKind::Immutable, |_| VariableKind::MutableWithoutValue);
        self.variables.push(Variable { name: ident.clone(), register: Some(register), kind });
        let annotation = annotation.map(|ty| quote!(: #ty));
        Ok(Twin::effect(quote_spanned!(ident.span()=>
            let mut #ident #annotation = ::iris::__private::Data::dummy();
            ::iris::__private::bind(#register, "", &::iris::__private::Source::Known);
        )))
    }

    /// Declares the variables of `pattern`, and gives the statements that fill their registers.
    pub(super) fn bind(&mut self, pattern: &Pat, source: &Source, is_comptime: bool) -> Result<TokenStream> {
        let mut bind_all = |parts: Vec<(&Pat, Source)>| {
            parts.into_iter().map(|(part, source)| self.bind(part, &source, is_comptime)).collect()
        };
        match pattern {
            Pat::Wild(_) | Pat::Rest(_) => Ok(TokenStream::new()),
            Pat::Type(typed) => self.bind(&typed.pat, source, is_comptime),
            Pat::Paren(inner) => self.bind(&inner.pat, source, is_comptime),
            Pat::Tuple(syn::PatTuple { elems, .. }) | Pat::TupleStruct(syn::PatTupleStruct { elems, .. }) => {
                let early_rest = elems.iter().rev().skip(1).find(|part| matches!(part, Pat::Rest(_)));
                if let Some(rest) = early_rest.filter(|_| !is_comptime) {
                    let advice = "write `_` for each field";
                    return Err(unsupported(rest, "`..` before the end of a pattern", advice));
                }
                bind_all(elems.iter().enumerate().map(|(index, part)| (part, source.field(index))).collect())
            }
            Pat::Struct(record) => {
                let fields = record.fields.iter().map(|it| (&*it.pat, source.field(member_name(&it.member))));
                bind_all(fields.collect())
            }
            Pat::Ident(variable)
                if is_comptime || (variable.by_ref.is_none() && variable.subpat.is_none()) =>
            {
                let name = &variable.ident;
                let is_mutable = variable.mutability.is_some();
                let register = (is_mutable || !is_comptime).then(|| self.new_register());
                let kind = if is_mutable { VariableKind::Mutable } else { VariableKind::Immutable };
                self.variables.push(Variable { name: name.clone(), register, kind });
                let text = name.to_string();
                let mut bindings = match register {
                    None => TokenStream::new(),
                    Some(register) if is_mutable => {
                        quote_spanned!(name.span()=> ::iris::__private::declare(#register, #text, &#source, &#name);)
                    }
                    Some(register) => quote!(::iris::__private::bind(#register, #text, &#source);),
                };
                if let Some((_, inner)) = &variable.subpat {
                    bindings.extend(self.bind(inner, source, is_comptime)?);
                }
                Ok(bindings)
            }
            Pat::Slice(slice) if is_comptime => {
                bind_all(slice.elems.iter().map(|part| (part, Source::Known)).collect())
            }
            Pat::Reference(inner) if is_comptime => self.bind(&inner.pat, source, is_comptime),
            // Every alternative binds the same names.
            Pat::Or(alternatives) if is_comptime => self.bind(&alternatives.cases[0], source, is_comptime),
            _ if is_comptime => Ok(TokenStream::new()),
            other => {
                Err(unsupported(other, "this pattern on a run-time value", "names, tuples and structs work"))
            }
        }
    }
}

fn leading_attributes(input: syn::parse::ParseStream) -> Result<Vec<Attribute>> {
    let attributes = Attribute::parse_outer(input)?;
    input.parse::<TokenStream>()?;
    Ok(attributes)
}

/// Refuses `#[cfg]`. A macro sees the code of every configuration, so it could not tell which variable a name means.
fn refuse_cfg(attributes: &[Attribute]) -> Result<()> {
    match attributes.iter().find(|attribute| attribute.path().is_ident("cfg")) {
        Some(cfg) => Err(unsupported(cfg, "`#[cfg]` on a statement", "use `if cfg!(…)`")),
        None => Ok(()),
    }
}
