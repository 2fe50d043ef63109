//! Branches, labeled blocks and jumps. The twin runs every arm of a run-time branch, one after the other.

use proc_macro2::{Delimiter, TokenStream};
use quote::{quote, quote_spanned};
use syn::{
    BinOp, Block, Expr, ExprBinary, ExprBlock, ExprIf, ExprMatch, Lifetime, Result, Stmt, parse_quote,
};

use super::expression::delimited;
use super::source::{Register, Source};
use super::spans::SpanRange;
use super::{Demand, Target, TargetKind, Translator, Twin, unsupported};

/// The translated body of a loop or a labeled block.
pub(super) struct Region<T> {
    pub label: Lifetime,
    pub body: T,
    /// The registers of the outer variables that the body assigns to.
    pub assigned: TokenStream,
    /// Whether a `break` leaves the construct.
    pub has_exit: bool,
    /// The statements that start each iteration of a loop in the plain function.
    pub prologue: Vec<Stmt>,
}

impl Translator {
    pub(super) fn branch(&mut self, branch: &mut ExprIf, demand: Demand) -> Result<Twin> {
        let (spans, result) = (SpanRange::of(branch), self.new_register());
        let demand = if branch.else_branch.is_some() { demand } else { Demand::Effect };
        let outer_variables = self.variables.len();
        let condition = self.condition(&mut branch.cond)?;
        let region = (!condition.constant).then(|| self.open_region());
        let chosen = self.new_register();
        let (assigned, (then, otherwise)) = self.with_assigned(|this| {
            let then = this.arm(&mut branch.then_branch, chosen, demand)?;
            this.variables.truncate(outer_variables);
            let otherwise =
                branch.else_branch.as_mut().map(|(_, arm)| this.expression_arm(arm, chosen, demand));
            Ok((then, otherwise.transpose()?))
        })?;
        let diverges = then.diverges && otherwise.as_ref().is_some_and(|arm| arm.diverges);
        let constant =
            condition.constant && then.constant && otherwise.as_ref().is_none_or(|arm| arm.constant);
        let (keyword, then) = (branch.if_token, then.tokens);
        let otherwise = branch
            .else_branch
            .as_ref()
            .zip(otherwise)
            .map(|((keyword, _), Twin { tokens, .. })| quote!(#keyword #tokens));
        let Twin { tokens: test, source, .. } = condition;
        let Some(region) = region else {
            let twin = Twin::new(quote!(#keyword #test #then #otherwise), Source::Register(chosen));
            return Ok(Twin { constant, diverges, ..twin });
        };
        self.regions -= 1;
        let demand = if diverges { Demand::Effect } else { demand };
        let set_outcome = set_outcome(
            result,
            demand,
            &quote!(#keyword __is_first #then #otherwise),
            &Source::Register(chosen),
        );
        let open = quote_spanned!(spans.first=> ::iris::__private::open_branch(#result, #assigned, &#source, __condition););
        let condition = syn::Ident::new("__condition", spans.first);
        let construct = quote! {
            let #condition = if #test { true } else { false };
            #open
            while let ::core::option::Option::Some(__is_first) = ::iris::__private::next_arm() { #region: { #set_outcome } }
        };
        Ok(self.wrap_construct(construct, result, spans, demand, diverges))
    }

    /// Translates the condition of an `if`, which may bind comptime values with `let`.
    fn condition(&mut self, condition: &mut Expr) -> Result<Twin> {
        let Expr::Let(test) = condition else { return self.expression(condition) };
        self.require_comptime(&mut test.expr, "`if let`")?;
        self.comptime_pattern(&test.pat)?;
        Ok(Twin::constant(test))
    }

    /// Translates `a && b` as `if a { b } else { false }`, and `a || b` likewise.
    pub(super) fn short_circuit(&mut self, binary: &mut ExprBinary) -> Result<Twin> {
        let ExprBinary { left, op, right, .. } = binary;
        let (truth, is_and) = (quote_spanned!(SpanRange::of(op).first=> bool), matches!(op, BinOp::And(_)));
        let (settled, second) = (!is_and, quote!({ let __second: #truth = #right; __second }));
        let (then, otherwise) =
            if is_and { (second, quote!({ #settled })) } else { (quote!({ #settled }), second) };
        let mut branch: ExprIf = parse_quote!(if true #then else #otherwise);
        branch.if_token.span = SpanRange::of(left).first;
        if let Expr::Let(test) = &**left {
            return Err(unsupported(test, "a chain of `let`", "nest the `if`s"));
        }
        std::mem::swap(&mut branch.cond, left);
        let twin = self.branch(&mut branch, Demand::Value);
        std::mem::swap(&mut branch.cond, left);
        // Translating has edited the plain form of the right operand, which must go back into `binary`.
        let arm = match &branch.else_branch {
            Some((_, otherwise)) if !is_and && let Expr::Block(arm) = &**otherwise => &arm.block,
            _ => &branch.then_branch,
        };
        if let Some(Stmt::Local(syn::Local { init: Some(init), .. })) = arm.stmts.first() {
            right.clone_from(&init.expr);
        }
        twin.map(|twin| Twin { tokens: SpanRange::of(binary).cover(twin.tokens), ..twin })
    }

    pub(super) fn comptime_match(&mut self, choice: &mut ExprMatch, demand: Demand) -> Result<Twin> {
        self.require_comptime(&mut choice.expr, "`match`")?;
        let (chosen, mut arms) = (self.new_register(), TokenStream::new());
        let (mut constant, mut diverges) = (true, true);
        for arm in &mut choice.arms {
            let body = self.scoped(|this| {
                this.comptime_pattern(&arm.pat)?;
                if let Some((_, guard)) = &mut arm.guard {
                    this.require_comptime(guard, "a `match` guard")?;
                }
                this.expression_arm(&mut arm.body, chosen, demand)
            })?;
            (constant, diverges) = (constant && body.constant, diverges && body.diverges);
            let guard = arm.guard.as_ref().map(|(keyword, guard)| quote!(#keyword #guard));
            let (attributes, pattern, body) = (&arm.attrs, &arm.pat, body.tokens);
            arms.extend(quote!(#(#attributes)* #pattern #guard => #body,));
        }
        let (keyword, value) = (choice.match_token, &choice.expr);
        let arms = delimited(Delimiter::Brace, choice.brace_token.span.join(), arms);
        Ok(Twin { constant, diverges, ..Twin::new(quote!(#keyword #value #arms), Source::Register(chosen)) })
    }

    fn require_comptime(&mut self, value: &mut Expr, construct: &str) -> Result<()> {
        if self.expression(value)?.constant {
            return Ok(());
        }
        let advice = "use `if`, or mark the parameter `#[comptime]`";
        Err(unsupported(value, &format!("{construct} on a run-time value"), advice))
    }

    pub(super) fn comptime_pattern(&mut self, pattern: &syn::Pat) -> Result<()> {
        if self.bind(pattern, &Source::Known, true)?.is_empty() {
            return Ok(());
        }
        Err(unsupported(pattern, "`mut` in this pattern", "copy the value with `let mut`"))
    }

    /// Translates an arm. When it runs, it points the register `chosen` at its value.
    fn arm(&mut self, block: &mut Block, chosen: Register, demand: Demand) -> Result<Twin> {
        self.block_then(block, demand, |source| set_alias(chosen, source, demand))
    }

    fn expression_arm(&mut self, arm: &mut Expr, chosen: Register, demand: Demand) -> Result<Twin> {
        if let Expr::Block(ExprBlock { label: None, block, .. }) = arm {
            return self.arm(block, chosen, demand);
        }
        let (preamble, twin) = self.with_preamble(|this| this.expression_for(arm, demand))?;
        let (set_alias, tokens) = (set_alias(chosen, &twin.source, demand), &twin.tokens);
        let end = (demand == Demand::Effect).then(|| quote!(;));
        Ok(Twin { tokens: quote!({ #set_alias #preamble #tokens #end }), ..twin })
    }

    pub(super) fn labeled_block(&mut self, labeled: &mut ExprBlock, demand: Demand) -> Result<Twin> {
        let (spans, result) = (SpanRange::of(labeled), self.new_register());
        let target = Target::new(TargetKind::Block, &labeled.label, result, demand);
        let Region { label, body, assigned, has_exit, .. } =
            self.target_body(target, |this| this.block(&mut labeled.block, demand))?;
        let set_outcome = set_outcome(result, demand, &body.tokens, &body.source);
        let construct = quote! {
            ::iris::__private::open_scope(#result, #assigned);
            #label: { #set_outcome }
            ::iris::__private::close_scope();
        };
        Ok(self.wrap_construct(construct, result, spans, demand, body.diverges && !has_exit))
    }

    /// Translates the body of a loop or a labeled block, as a region.
    pub(super) fn target_body<T>(
        &mut self,
        target: Target,
        body: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Region<T>> {
        self.targets.push(target);
        let (label, first) = (self.open_region(), self.assigned.len());
        let (assigned, body) = self.with_assigned(|this| this.scoped(body))?;
        self.regions -= 1;
        let has_exit = self.targets.pop().is_some_and(|target| target.has_exit);
        Ok(Region { label, body, assigned, has_exit, prologue: self.iteration_prologue(first) })
    }

    /// Wraps the statements that record a construct in an expression of the construct's type.
    pub(super) fn wrap_construct(
        &mut self,
        construct: TokenStream,
        result: Register,
        spans: SpanRange,
        demand: Demand,
        diverges: bool,
    ) -> Twin {
        let outcome = result.outcome();
        let new = quote_spanned!(spans.first=> ::iris::__private::Outcome::new(#result));
        match demand {
            _ if diverges => {
                let leave = self.leave_region();
                let declare = (demand == Demand::Value)
                    .then(|| quote!(let #outcome = ::iris::__private::Outcome::<()>::new(#result);));
                Twin::effect(quote!({ #declare #construct ::iris::__private::end_program(); #leave }))
                    .diverging(true)
            }
            Demand::Effect => Twin::effect(quote!({ #construct })),
            Demand::Value => Twin::new(
                spans.cover(quote!({ let #outcome = #new; #construct #outcome.dummy() })),
                Source::Register(result),
            ),
        }
    }

    /// The `break` that skips the dead code after a jump.
    pub(super) fn leave_region(&mut self) -> TokenStream {
        // The function's own region exists only if something leaves it.
        self.returns.has_exit |= self.regions == 1;
        let region = self.region();
        quote!(break #region)
    }

    pub(super) fn jump(&mut self, jump: &mut Expr) -> Result<Twin> {
        let stray = syn::Error::new_spanned(&*jump, "there is no loop or label here to jump to");
        let (register, demand, value) = match jump {
            Expr::Break(exit) => {
                let target = self.target(&exit.label).ok_or(stray)?;
                target.has_exit = true;
                (target.register, target.demand, exit.expr.as_deref_mut())
            }
            Expr::Continue(next) => match self.target(&next.label) {
                Some(Target { kind: TargetKind::Loop(iteration), .. }) => (*iteration, Demand::Effect, None),
                _ => return Err(stray),
            },
            Expr::Return(exit) => {
                self.returns.has_exit = true;
                (self.returns.register, Demand::Value, exit.expr.as_deref_mut())
            }
            other => return self.expression(other),
        };
        let set_outcome = match value {
            Some(value) => {
                let (preamble, twin) = self.with_preamble(|this| this.expression(value))?;
                let set_outcome = set_outcome(register, demand, &twin.tokens, &twin.source);
                quote!(#preamble #set_outcome)
            }
            None => TokenStream::new(),
        };
        let leave = self.leave_region();
        Ok(Twin::effect(quote!({ #set_outcome ::iris::__private::jump(#register); #leave })).diverging(true))
    }

    fn target(&mut self, label: &Option<Lifetime>) -> Option<&mut Target> {
        self.targets.iter_mut().rev().find(|target| match label {
            Some(_) => target.label == *label,
            None => target.kind != TargetKind::Block,
        })
    }
}

fn set_alias(chosen: Register, source: &Source, demand: Demand) -> TokenStream {
    match demand {
        Demand::Value => quote!(::iris::__private::alias(#chosen, &#source);),
        Demand::Effect => TokenStream::new(),
    }
}

/// The statements that evaluate `value` and make it the value of the construct whose register is `result`.
fn set_outcome(result: Register, demand: Demand, value: &TokenStream, source: &Source) -> TokenStream {
    let outcome = result.outcome();
    match demand {
        Demand::Value => quote!(let __value = #value; #outcome.set(&#source, __value);),
        Demand::Effect => quote!(#value;),
    }
}
