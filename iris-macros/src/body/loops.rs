//! Loops. The twin runs a loop's body once, unless the loop is over comptime values.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::{Expr, ExprForLoop, ExprLoop, ExprWhile, Label, Result, parse_quote};

use super::control::Region;
use super::source::{Register, Source};
use super::spans::SpanRange;
use super::{Demand, Target, TargetKind, Translator, Twin, unsupported};

impl Translator {
    pub(super) fn endless_loop(&mut self, repeat: &mut ExprLoop, demand: Demand) -> Result<Twin> {
        let spans = SpanRange::of(repeat);
        let (target, exit, iteration) = self.loop_target(&repeat.label, demand);
        let Region { label, body, assigned, has_exit, prologue } =
            self.target_body(target, |this| this.block(&mut repeat.body, Demand::Effect))?;
        repeat.body.stmts.splice(..0, prologue);
        let (open, body) = (open_loop(spans, exit, iteration, &assigned), body.tokens);
        let construct = quote!(#open #label: #body ::iris::__private::close_loop(););
        Ok(self.wrap_construct(construct, exit, spans, demand, !has_exit))
    }

    pub(super) fn while_loop(&mut self, repeat: &mut ExprWhile) -> Result<Twin> {
        let spans = SpanRange::of(repeat);
        let (target, exit, iteration) = self.loop_target(&repeat.label, Demand::Effect);
        let Region { label, body, assigned, prologue, .. } = self.target_body(target, |this| {
            let (preamble, Twin { tokens, source, .. }) = this.with_preamble(|this| this.expression(&mut repeat.cond))?;
            let body = this.block(&mut repeat.body, Demand::Effect)?.tokens;
            Ok(quote!(#preamble ::iris::__private::jump_unless(#exit, &#source, if #tokens { true } else { false }); #body))
        })?;
        if let ([_, ..], condition) = (&prologue[..], &repeat.cond) {
            *repeat.cond = Expr::Verbatim(quote!({ #(#prologue)* #condition }));
        }
        let open = open_loop(spans, exit, iteration, &assigned);
        Ok(Twin::effect(quote!({ #open #label: { #body } ::iris::__private::close_loop(); })))
    }

    pub(super) fn for_loop(&mut self, repeat: &mut ExprForLoop) -> Result<Twin> {
        if is_unrolled(&repeat.expr) {
            return self.unrolled_loop(repeat);
        }
        let spans = SpanRange::of(&repeat.expr);
        let Header { range, step, reversed } = Header::peel(&mut repeat.expr)?;
        let mut operands = self.operands(std::iter::once(range).chain(step))?;
        let Twin { tokens: range, source: range_source, .. } = operands.remove(0);
        let Twin { tokens: step, source: step_source, .. } =
            operands.pop().unwrap_or(Twin::constant(&1usize));
        let item = self.new_register();
        check_step(&mut repeat.expr);

        let (target, exit, iteration) = self.loop_target(&repeat.label, Demand::Effect);
        let outer = self.variables.len();
        let Region { label, body, assigned, prologue, .. } = self.target_body(target, |this| {
            let bindings = this.bind(&repeat.pat, &Source::Register(item), false)?;
            let body = this.block(&mut repeat.body, Demand::Effect)?.tokens;
            repeat.body.stmts.splice(..0, this.trackers(outer..this.variables.len()));
            Ok((bindings, body))
        })?;
        repeat.body.stmts.splice(..0, prologue);
        let (pattern, (bindings, body), [before_step, after_step]) = (&repeat.pat, body, reversed);
        let header = quote! {
            &::iris::__private::ForLoop {
                exit: #exit, iteration: #iteration, item: #item, assigned: #assigned, range: #range_source,
                step: #step_source, reversed_before_step: #before_step, reversed_after_step: #after_step,
            }
        };
        let open = quote_spanned!(spans.first=> ::iris::__private::open_for(#header, #range, #step));
        Ok(Twin::effect(
            quote!({ let #pattern = #open; #bindings #label: #body ::iris::__private::close_for(); }),
        ))
    }

    fn unrolled_loop(&mut self, repeat: &mut ExprForLoop) -> Result<Twin> {
        self.expression(&mut repeat.expr)?;
        let (target, exit, iteration) = self.loop_target(&repeat.label, Demand::Effect);
        let Region { label, body, assigned, prologue, .. } = self.target_body(target, |this| {
            this.comptime_pattern(&repeat.pat)?;
            Ok(this.block(&mut repeat.body, Demand::Effect)?.tokens)
        })?;
        repeat.body.stmts.splice(..0, prologue);
        let ExprForLoop { pat, expr, .. } = repeat;
        Ok(Twin::effect(quote!({
            ::iris::__private::open_scope(#exit, #assigned);
            for #pat in #expr {
                ::iris::__private::start_iteration(#assigned);
                ::iris::__private::open_scope(#iteration, #assigned);
                #label: #body
                ::iris::__private::close_scope();
            }
            ::iris::__private::close_scope();
        })))
    }

    fn loop_target(&mut self, label: &Option<Label>, demand: Demand) -> (Target, Register, Register) {
        let (exit, iteration) = (self.new_register(), self.new_register());
        (Target::new(TargetKind::Loop(iteration), label, exit, demand), exit, iteration)
    }
}

fn open_loop(spans: SpanRange, exit: Register, iteration: Register, assigned: &TokenStream) -> TokenStream {
    quote_spanned!(spans.first=> ::iris::__private::open_loop(#exit, #iteration, #assigned);)
}

fn is_unrolled(values: &Expr) -> bool {
    matches!(values, Expr::Array(_))
        || matches!(values, Expr::Macro(call) if call.mac.path.is_ident("comptime"))
}

/// The parts of `range.rev().step_by(step).rev()`, where each call is optional.
struct Header<'e> {
    range: &'e mut Expr,
    step: Option<&'e mut Expr>,
    /// Whether the range is reversed before `step_by`, and after it.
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

/// Gives a plain `while` or `loop` a guard, so that on the reference device a spin times out as on other devices.
pub(super) fn guard_spin(repeat: &mut Expr) {
    let (spans, guard) = (SpanRange::of(repeat), Ident::new("__spin", Span::mixed_site()));
    if let Expr::Loop(ExprLoop { body, .. }) | Expr::While(ExprWhile { body, .. }) = repeat {
        body.stmts.insert(0, parse_quote!(#guard.check();));
    }
    let begin = quote_spanned!(spans.first=> ::iris::__private::SpinGuard::new());
    *repeat = parse_quote!({ let #guard = #begin; #repeat });
}

/// Makes a step of zero fault on the reference device as it does on the others.
fn check_step(values: &mut Expr) {
    if let Ok(Header { step: Some(step), .. }) = Header::peel(values) {
        let spans = SpanRange::of(step);
        *step = Expr::Verbatim(quote_spanned!(spans.first=> ::iris::__private::check_step(#step)));
    }
}
