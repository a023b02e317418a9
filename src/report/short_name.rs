//! The names of C++ functions as a reader would write them.

/// Returns a C++ function's name without its result, its template arguments and its parameters. Any other stays whole.
pub fn short_name(name: &str) -> String {
    let name = name.replace("(anonymous namespace)::", "").replace("[abi:cxx11]", "").replace("__cxx11::", "");
    // Only C++ has parameters in its names. Go has `main.(*T).f`, and Rust `<(A, B) as T>::f`.
    let end = name.rsplit_once(')').map(|(_, end)| end.split(" [clone").next().unwrap_or(end));
    if !end.is_some_and(|end| end.split_whitespace().all(|word| ["const", "volatile", "&", "&&"].contains(&word))) {
        return name;
    }
    let (mut short, mut rest, mut depth) = (String::new(), name.as_str(), 0_usize);
    while let Some(character) = rest.chars().next() {
        // The symbol of an operator is neither a bracket nor a parameter.
        let symbol = if depth == 0 && short.ends_with("operator") { operator_symbol(rest) } else { "" };
        short += symbol;
        rest = &rest[symbol.len()..];
        if !symbol.is_empty() {
            continue;
        }
        match character {
            '<' | '(' => depth += 1,
            '>' | ')' => depth = depth.saturating_sub(1),
            ' ' if depth == 0 && is_qualifier(rest) => rest = rest.find("::").map_or(" ", |scope| &rest[scope - 1..]),
            // What came before was the type of the result.
            ' ' if depth == 0 && !short.contains("operator") => short.clear(),
            _ if depth == 0 => short.push(character),
            _ => {}
        }
        rest = &rest[character.len_utf8()..];
    }
    short
        .trim_end()
        .replace("std::basic_string::basic_string", "std::string::string")
        .replace("std::basic_string", "std::string")
}

fn operator_symbol(text: &str) -> &str {
    let length =
        if text.starts_with("()") { 2 } else { text.find(|own: char| !"<>=-*".contains(own)).unwrap_or(text.len()) };
    &text[..length]
}

fn is_qualifier(text: &str) -> bool {
    [" const", " volatile", " &", " [clone"].iter().any(|word| text.starts_with(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpp_names_lose_all_but_their_scopes_and_other_names_nothing() {
        let string = "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >";
        for (name, short) in [
            (
                "void std::vector<int, std::allocator<int> >::_M_realloc_insert<int const&>(int*, int const&)",
                "std::vector::_M_realloc_insert",
            ),
            (&format!("{string}::append(char const*)"), "std::string::append"),
            ("(anonymous namespace)::Shop::name[abi:cxx11]() const [clone .isra.0]", "Shop::name"),
            ("operator delete(void*, unsigned long)", "operator delete"),
            ("bool operator< <int>(Box<int> const&, Box<int> const&)", "operator<"),
            ("Shop::open() const::{lambda(int)#1}::operator()(int) const", "Shop::open::{lambda#1}::operator()"),
            ("std::unique_ptr<Job>::operator->() const", "std::unique_ptr::operator->"),
        ] {
            assert_eq!(short_name(name), short);
        }
        for name in
            ["main", "main.(*Queue).push", "<(A, B) as core::fmt::Debug>::fmt", "core::ptr::drop_in_place<(u8, u8)>"]
        {
            assert_eq!(short_name(name), name);
        }
    }
}
