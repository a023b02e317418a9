//! The XML documents that list a process's threads and libraries for GDB.

use std::fmt::Write;

use etmdb_core::{LibraryList, Thread};

use crate::Target;

/// Returns the object that `qXfer:threads:read` reads.
pub fn thread_list(target: &mut dyn Target, threads: &[Thread]) -> String {
    let process = target.process_id();
    let mut xml = String::from("<threads>");
    for thread in threads {
        let _ = write!(xml, r#"<thread id="p{process:x}.{:x}""#, thread.id.0);
        if !thread.name.is_empty() {
            let _ = write!(xml, r#" name="{}""#, escape(&thread.name));
        }
        match target.thread_state(thread.id) {
            Some(state) => xml += &format!(">{}</thread>", escape(&state)),
            None => xml += "/>",
        }
    }
    xml + "</threads>"
}

/// Returns the object that `qXfer:libraries-svr4:read` reads.
pub fn library_list(list: &LibraryList) -> String {
    let main = list.main_link_map.map(|address| format!(r#" main-lm="{address:#x}""#)).unwrap_or_default();
    let mut xml = format!(r#"<library-list-svr4 version="1.0"{main}>"#);
    for library in &list.libraries {
        let name = escape(&library.path.to_string_lossy());
        let _ = write!(
            xml,
            r#"<library name="{name}" lm="{:#x}" l_addr="{:#x}" l_ld="{:#x}" lmid="0x0"/>"#,
            library.link_map, library.bias, library.dynamic
        );
    }
    xml + "</library-list-svr4>"
}

/// Returns text that is safe in an attribute or an element. XML cannot carry control characters at all.
fn escape(text: &str) -> String {
    let mut xml = String::new();
    for character in text.chars() {
        match character {
            '&' | '<' | '>' | '"' => xml += &format!("&#{};", u32::from(character)),
            _ if character.is_control() => xml.push('?'),
            _ => xml.push(character),
        }
    }
    xml
}
