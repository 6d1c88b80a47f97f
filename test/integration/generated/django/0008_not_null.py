from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('shop', '0007_unique'),
    ]

    operations = [
        migrations.AlterField(
            model_name='order',
            name='note',
            field=models.TextField(),
        ),
    ]
