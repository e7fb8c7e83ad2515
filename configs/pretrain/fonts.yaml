# The fonts that pretraining draws, by Debian package. `files` lies under /usr/share/fonts.
# No font shows the `held_out` scripts, so that scores on them say how the features do on a script never seen.
held_out: [BALINESE, TAGALOG]
packages:
  - {package: fonts-noto-core, files: "truetype/noto/Noto[SNLRK]*.ttf", license: OFL-1.1}
  - {package: fonts-noto-color-emoji, files: "truetype/noto/NotoColorEmoji.ttf", license: OFL-1.1, pictures: true}
  - {package: fonts-dejavu-core, files: "truetype/dejavu/DejaVuS???.ttf", license: Bitstream-Vera}
  - {package: fonts-liberation2, files: "truetype/liberation2/*.ttf", license: OFL-1.1}
  - {package: fonts-nanum, files: "truetype/nanum/Nanum[GM]*[co].ttf", license: OFL-1.1}
  - {package: fonts-klee, files: "truetype/klee/*.ttf", license: OFL-1.1}
  - {package: fonts-yusei-magic, files: "truetype/yusei-magic/*.ttf", license: OFL-1.1}
  - {package: fonts-comic-neue, files: "opentype/comic-neue/*.otf", license: OFL-1.1}
  - {package: fonts-dkg-handwriting, files: "truetype/fifthhorseman/dkg*.ttf", license: OFL-1.1}
  - {package: fonts-breip, files: "truetype/breip/Breip.ttf", license: OFL-1.0}
  - {package: fonts-bwht, files: "opentype/bwht/*.otf", license: OFL-1.1}
  - {package: fonts-dancingscript, files: "opentype/dancingscript/*.otf", license: OFL-1.1}
  - {package: fonts-humor-sans, files: "truetype/humor-sans/*.ttf", license: OFL-1.1}
  - {package: fonts-kaushanscript, files: "opentype/kaushanscript/*.otf", license: OFL-1.1}
  - {package: fonts-kristi, files: "truetype/kristi/*.ttf", license: OFL-1.1}
  - {package: fonts-leckerli-one, files: "truetype/leckerli-one/*.ttf", license: OFL-1.1}
  - {package: fonts-font-awesome, files: "opentype/font-awesome/*.otf", license: OFL-1.1}
  - {package: fonts-material-design-icons-iconfont, files: "truetype/material-design-icons-iconfont/*.ttf", license: Apache-2.0}
