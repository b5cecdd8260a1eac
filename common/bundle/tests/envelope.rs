//! Encrypted archives, whole and damaged.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use tar::{EntryType, Header};
use teesched_bundle::archive::{self, Fault};
use teesched_bundle::envelope::{self, Fingerprint};
use teesched_bundle::keys::{self, Identity};
use tempfile::TempDir;

fn sealed(tree: &Path, key: &Identity) -> (Vec<u8>, Fingerprint) {
    let (mut file, items) = (Vec::new(), archive::list(Path::new("top"), tree, false));
    let fingerprint = envelope::seal(&mut file, &key.to_public(), &"note", items).unwrap();
    (file, fingerprint)
}

fn opened(file: &[u8], expected: &Fingerprint, key: &Identity) -> (Result<String, Fault>, TempDir) {
    let folder = TempDir::new().unwrap();
    (envelope::open(file, expected, key, folder.path()), folder)
}

#[test]
fn names_modes_times_and_links_come_back() {
    let (tree, key) = (TempDir::new().unwrap(), Identity::generate());
    let name = format!("a b\n$(é){}", "x".repeat(200));
    fs::write(tree.path().join(&name), "content").unwrap();
    fs::set_permissions(tree.path().join(&name), PermissionsExt::from_mode(0o4750)).unwrap();
    fs::create_dir(tree.path().join("empty")).unwrap();
    symlink(&name, tree.path().join("link")).unwrap();
    let (file, fingerprint) = sealed(tree.path(), &key);
    let (note, folder) = opened(&file, &fingerprint, &key);
    assert_eq!(note.unwrap(), "note");
    let top = folder.path().join("top");
    assert_eq!(fs::read_to_string(top.join("link")).unwrap(), "content");
    assert!(top.join("link").is_symlink() && top.join("empty").is_dir());
    let [old, new] = [tree.path(), &top].map(|folder| folder.join(&name).metadata().unwrap());
    assert_eq!((new.mode() & 0o7777, new.mtime()), (0o750, old.mtime()));
}

#[test]
fn any_change_cut_or_forgery_is_found() {
    let (tree, key) = (TempDir::new().unwrap(), Identity::generate());
    fs::write(tree.path().join("data"), vec![7; 200_000]).unwrap();
    let (file, fingerprint) = sealed(tree.path(), &key);
    for at in (0..file.len()).step_by(4999).chain([100, file.len() - 1]) {
        let mut changed = file.clone();
        changed[at] ^= 1;
        for bad in [&changed, &file[..at]] {
            assert!(matches!(opened(bad, &fingerprint, &key).0, Err(Fault::Altered)), "{at}");
        }
    }
    // Anyone who knows the recipient can encrypt to it.
    let (outcome, folder) = opened(&sealed(tree.path(), &key).0, &fingerprint, &key);
    assert!(matches!(outcome, Err(Fault::Altered)));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    assert!(opened(&file, &fingerprint, &Identity::generate()).0.is_err());
}

#[test]
fn a_full_disk_is_the_error() {
    let (full, to) = (fs::File::create("/dev/full").unwrap(), Identity::generate().to_public());
    let program = std::env::current_exe().unwrap();
    let error = envelope::seal(full, &to, &0, archive::list(Path::new("a"), &program, false));
    assert!(error.unwrap_err().to_string().contains("No space left"));
}

#[test]
fn nothing_is_written_outside_the_folder() {
    let (file, link) = (EntryType::Regular, EntryType::Symlink);
    for entries in [
        &[(file, "../out")][..],
        &[(link, "up"), (file, "up/out")],
        &[(link, "up"), (link, "up/out")],
        &[(EntryType::Link, "hard")],
    ] {
        let mut builder = tar::Builder::new(Vec::new());
        for (kind, name) in [(file, "note")].iter().chain(entries) {
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(*kind);
            header.set_link_name("..").unwrap();
            header.set_mode(0o644);
            header.set_size(1);
            header.set_cksum();
            builder.append(&header, &b"1"[..]).unwrap();
        }
        let parent = TempDir::new().unwrap();
        let folder = TempDir::new_in(&parent).unwrap();
        assert!(archive::unpack::<u8>(&*builder.into_inner().unwrap(), folder.path()).is_err());
        assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 1);
    }
}

#[test]
fn a_recipient_of_low_order_is_refused() {
    let zero =
        bech32::encode("age", bech32::ToBase32::to_base32(&[0; 32]), bech32::Variant::Bech32);
    assert!(keys::recipient(&zero.unwrap()).is_err());
    assert!(keys::recipient(&Identity::generate().to_public().to_string()).is_ok());
}
