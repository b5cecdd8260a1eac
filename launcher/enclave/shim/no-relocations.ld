/* Nothing relocates the shim, so its data must hold no address. */
ASSERT(SIZEOF(.rela.dyn) == 0, "the shim needs relocations");
