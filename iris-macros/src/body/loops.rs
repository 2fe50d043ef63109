//! Loops. The twin runs a loop's body once, unless the loop is over comptime values.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::{Expr, ExprForLoop, ExprLoop, ExprWhile, Label, Result, parse_quote};

use super::source::{Register, Source};
use super::spans::Extent;
use super::{Demand, Target, TargetKind, Translator, Twin, unsupported};

impl Translator {
    pub(super) fn endless_loop(&mut self, repeat: &mut ExprLoop, demand: Demand) -> Result<Twin> {
        let extent = Extent::of(repeat);
        let (target, exit, round) = self.loop_target(&repeat.label, demand);
        let first = self.assigned.len();
        let (assigned, region, body, is_left) =
            self.inside(target, |this| this.block(&mut repeat.body, Demand::Effect))?;
        repeat.body.stmts.splice(..0, self.start_of_round(first));
        let (open, body) = (open_loop(extent, exit, round, &assigned), body.tokens);
        let construct = quote!(#open #region: #body ::iris::stage::close_loop(););
        Ok(self.conclude(construct, exit, extent, demand, !is_left))
    }

    pub(super) fn while_loop(&mut self, repeat: &mut ExprWhile) -> Result<Twin> {
        let extent = Extent::of(repeat);
        let (target, exit, round) = self.loop_target(&repeat.label, Demand::Effect);
        let first = self.assigned.len();
        let (assigned, region, body, _) = self.inside(target, |this| {
            let (preamble, Twin { tokens, source, .. }) = this.with_preamble(|this| this.expression(&mut repeat.cond))?;
            let body = this.block(&mut repeat.body, Demand::Effect)?.tokens;
            Ok(quote!(#preamble ::iris::stage::jump_unless(#exit, &#source, if #tokens { true } else { false }); #body))
        })?;
        let (start, condition) = (self.start_of_round(first), &repeat.cond);
        if !start.is_empty() {
            *repeat.cond = Expr::Verbatim(quote!({ #(#start)* #condition }));
        }
        let open = open_loop(extent, exit, round, &assigned);
        Ok(Twin::effect(quote!({ #open #region: { #body } ::iris::stage::close_loop(); })))
    }

    pub(super) fn for_loop(&mut self, repeat: &mut ExprForLoop) -> Result<Twin> {
        if is_unrolled(&repeat.expr) {
            return self.unrolled_loop(repeat);
        }
        let extent = Extent::of(&repeat.expr);
        let Header { range, step, reversed } = Header::peel(&mut repeat.expr)?;
        let has_step = step.is_some();
        let mut operands = self.operands(std::iter::once(range).chain(step))?;
        let step = if has_step { operands.pop() } else { None }.unwrap_or_else(|| Twin::constant(&1usize));
        let (Twin { tokens: step, source: step_source, .. }, range) = (step, operands.remove(0));
        let (range, range_source, item) = (range.tokens, range.source, self.new_register());
        check_step(&mut repeat.expr);

        let (target, exit, round) = self.loop_target(&repeat.label, Demand::Effect);
        let (first, outer) = (self.assigned.len(), self.variables.len());
        let (assigned, region, (bindings, body), _) = self.inside(target, |this| {
            let bindings = this.bind(&repeat.pat, &Source::Register(item), false)?;
            let body = this.block(&mut repeat.body, Demand::Effect)?.tokens;
            repeat.body.stmts.splice(..0, this.companions(outer..this.variables.len()));
            Ok((bindings, body))
        })?;
        repeat.body.stmts.splice(..0, self.start_of_round(first));
        let (pattern, [before_step, after_step]) = (&repeat.pat, reversed);
        let header = quote! {
            &::iris::stage::ForLoop {
                exit: #exit, round: #round, item: #item, assigned: #assigned, range: #range_source,
                step: #step_source, reversed_before_step: #before_step, reversed_after_step: #after_step,
            }
        };
        let open = quote_spanned!(extent.first=> ::iris::stage::open_for(#header, #range, #step));
        Ok(Twin::effect(
            quote!({ let #pattern = #open; #bindings #region: #body ::iris::stage::close_for(); }),
        ))
    }

    fn unrolled_loop(&mut self, repeat: &mut ExprForLoop) -> Result<Twin> {
        self.expression(&mut repeat.expr)?;
        let (target, exit, round) = self.loop_target(&repeat.label, Demand::Effect);
        let first = self.assigned.len();
        let (assigned, region, body, _) = self.inside(target, |this| {
            this.comptime_pattern(&repeat.pat)?;
            Ok(this.block(&mut repeat.body, Demand::Effect)?.tokens)
        })?;
        repeat.body.stmts.splice(..0, self.start_of_round(first));
        let ExprForLoop { pat, expr, .. } = repeat;
        Ok(Twin::effect(quote!({
            ::iris::stage::open_scope(#exit, #assigned);
            for #pat in #expr {
                ::iris::stage::start_round(#assigned);
                ::iris::stage::open_scope(#round, #assigned);
                #region: #body
                ::iris::stage::close_scope();
            }
            ::iris::stage::close_scope();
        })))
    }

    fn loop_target(&mut self, label: &Option<Label>, demand: Demand) -> (Target, Register, Register) {
        let (exit, round) = (self.new_register(), self.new_register());
        (Target::new(TargetKind::Loop { round }, label, exit, demand), exit, round)
    }
}

fn open_loop(extent: Extent, exit: Register, round: Register, assigned: &TokenStream) -> TokenStream {
    quote_spanned!(extent.first=> ::iris::stage::open_loop(#exit, #round, #assigned);)
}

fn is_unrolled(values: &Expr) -> bool {
    matches!(values, Expr::Array(_))
        || matches!(values, Expr::Macro(call) if call.mac.path.is_ident("comptime"))
}

/// `range.rev().step_by(step).rev()`, with any of the calls left out.
struct Header<'e> {
    range: &'e mut Expr,
    step: Option<&'e mut Expr>,
    /// Whether the order is turned round before the step is taken, and after.
    reversed: [bool; 2],
}

impl<'e> Header<'e> {
    fn peel(values: &'e mut Expr) -> Result<Self> {
        let is_adaptor =
            matches!(values, Expr::MethodCall(call) if call.method == "rev" || call.method == "step_by");
        match (values, is_adaptor) {
            (Expr::MethodCall(call), true) => {
                let mut header = Self::peel(&mut call.receiver)?;
                match (call.args.first_mut(), &header.step) {
                    (None, step) => header.reversed[usize::from(step.is_some())] ^= true,
                    (step, None) => header.step = step,
                    _ => return Err(unsupported(&call.method, "a second `step_by`", "multiply the steps")),
                }
                Ok(header)
            }
            (range, _) => Ok(Self { range, step: None, reversed: [false; 2] }),
        }
    }
}

/// Lets the reference device end a `while` or a `loop` that spins, as the others do.
pub(super) fn count_rounds(repeat: &mut Expr) {
    let (extent, rounds) = (Extent::of(repeat), Ident::new("__rounds", Span::mixed_site()));
    if let Expr::Loop(ExprLoop { body, .. }) | Expr::While(ExprWhile { body, .. }) = repeat {
        body.stmts.insert(0, parse_quote!(#rounds.count();));
    }
    let begin = quote_spanned!(extent.first=> ::iris::stage::Rounds::begin());
    *repeat = parse_quote!({ let #rounds = #begin; #repeat });
}

/// Makes a step of zero fault on the reference device as it does on the others.
fn check_step(values: &mut Expr) {
    if let Ok(Header { step: Some(step), .. }) = Header::peel(values) {
        let extent = Extent::of(step);
        *step = Expr::Verbatim(quote_spanned!(extent.first=> ::iris::stage::check_step(#step)));
    }
}
