/* What liblockstep.so exports: namespace lockstep, without lockstep::internal, which is mangled as
   8lockstep8internal. */
{
  global:
    _ZN8lockstep[1-79]*;
    _ZN8lockstep8[A-Za-hj-z]*;
    _ZNK8lockstep[1-79]*;
    _ZNK8lockstep8[A-Za-hj-z]*;
    _ZT[ISV]N8lockstep[1-79]*;
    _ZT[ISV]N8lockstep8[A-Za-hj-z]*;
    /* Public templates call these. */
    _ZN8lockstep8internal18construct_deferred*;
    _ZN8lockstep8internal14recompute_list*;
  local:
    *;
};
