<annotation>
<filename>00002.jpg</filename>
<size><width>64</width><height>64</height><depth>3</depth></size>
<object><name>square</name><bndbox><xmin>15</xmin><ymin>4</ymin><xmax>32</xmax><ymax>21</ymax></bndbox></object>
<object><name>square</name><bndbox><xmin>41</xmin><ymin>23</ymin><xmax>64</xmax><ymax>46</ymax></bndbox></object>
</annotation>
