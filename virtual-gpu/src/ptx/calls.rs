//! Inlines calls. The parser reads the callee's text again at each call, so the machine needs no stack.

use super::decode::{Operand, Statement};
use super::lexer::Lexer;
use super::parser::variable;
use super::{Parsed, Space};

/// The label that follows a callee's body. No label of the text can have this name.
pub const RETURN: &str = "end of the call";

/// The limit on nested calls. Only recursion reaches it.
pub const MAX_DEPTH: usize = 16;

/// A `.func` that has a body.
#[derive(Clone)]
pub struct Callee<'a> {
    /// The names of its results, and then of its parameters.
    pub formals: Vec<&'a str>,
    /// The text after its opening brace.
    pub body: Lexer<'a>,
}

/// Reads what follows the word `.func`. A declaration with no body gives `None`.
pub fn function<'a>(lexer: &mut Lexer<'a>) -> Parsed<Option<(&'a str, Callee<'a>)>> {
    let formal = |lexer: &mut Lexer<'a>| {
        lexer.expect(".param")?;
        variable(lexer, Space::Local).map(|(name, _)| name)
    };
    let (name, formals) = signature(lexer, formal)?;
    lexer.eat(".noreturn");
    let mut body = lexer.clone();
    lexer.skip_declaration()?;
    Ok(body.eat("{").then_some((name, Callee { formals, body })))
}

/// Reads what follows the opcode `call`. Returns the callee's name, and the names of the results and then the
/// arguments.
pub fn call<'a>(lexer: &mut Lexer<'a>) -> Parsed<(&'a str, Vec<&'a str>)> {
    let call = signature(lexer, |lexer| Ok(lexer.take()))?;
    lexer.expect(";").map(|()| call)
}

/// Reads `(results) name (parameters)`, where either list may be absent. A call has commas between the three.
fn signature<'a>(
    lexer: &mut Lexer<'a>,
    item: impl Fn(&mut Lexer<'a>) -> Parsed<&'a str>,
) -> Parsed<(&'a str, Vec<&'a str>)> {
    let list = |lexer: &mut Lexer<'a>| if lexer.eat("(") { lexer.list(")", &item) } else { Ok(Vec::new()) };
    let results = list(lexer)?;
    lexer.eat(",");
    let name = lexer.take();
    lexer.eat(",");
    Ok((name, [results, list(lexer)?].concat()))
}

/// Inside a callee, `ret` is a branch to the end of the call.
pub fn redirect_return(statement: Statement<'_>) -> Statement<'_> {
    match statement.name {
        "ret" | "ret.uni" => Statement { name: "bra", operands: vec![Operand::Name(RETURN)], ..statement },
        _ => statement,
    }
}
